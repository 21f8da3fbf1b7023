"""Installs each peer in a virtual environment of its own, outside the checkout."""

import subprocess
import sys
from pathlib import Path

CACHE = Path.home() / ".cache/sluice-bench"
RAY_LLM = CACHE / "ray-llm-2.61.0"
VLLM_ROUTER = CACHE / "vllm-router-0.1.17"

# Ray Serve LLM takes its request models from vLLM, which needs a torch but none of its kernels.
_CPU_TORCH = "torch==2.13.0+cpu"
_FOR_CUDA = """torch torchaudio torchvision torchcodec PyNvVideoCodec flashinfer-python tilelang
    nvidia-cudnn-frontend nvtx fastsafetensors instanttensor nvidia-cutlass-dsl quack-kernels
    tokenspeed-mla humming-kernels nixl nixl-cu13""".split()  # noqa: SIM905


def is_built(environment: Path) -> bool:
    return (environment / "built").exists()


def build(environment: Path) -> None:
    """Create a peer's environment and install the peer, unless that has been done."""
    if is_built(environment):
        return
    subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
    uv += ["--python", str(environment / "bin/python")]
    if environment == VLLM_ROUTER:
        subprocess.run([*uv, "vllm-router==0.1.17"], check=True)
    else:
        _install_cpu_torch(environment)
        left_out = environment / "left-out.txt"
        left_out.write_text("\n".join(_FOR_CUDA))
        wanted = ["ray[llm]==2.61.0", "sympy", "networkx"]  # the last two are torch's
        subprocess.run([*uv, *wanted, "--excludes", left_out], check=True)
    (environment / "built").touch()


def _install_cpu_torch(environment: Path) -> None:
    """Install torch for CPU. As in the Makefile, pip's own index is tried first, for mirrors."""
    pip = [str(environment / "bin/pip"), "install", "--quiet", "--no-deps", _CPU_TORCH]
    if subprocess.run(pip, stderr=subprocess.DEVNULL).returncode:
        subprocess.run([*pip, "--index-url", "https://download.pytorch.org/whl/cpu"], check=True)
