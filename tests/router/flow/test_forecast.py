import pytest

from tests.router.flow.harness import Rig


def reserved(rig, tenant, estimate, counted):
    request = rig.send(tenant, input_tokens=estimate)
    tokens = rig.replica("a").tokens
    rig.progress(request, estimate)
    rig.progress(request, counted, 2)
    rig.finish(request)
    return tokens


def test_prompt_estimates_follow_the_engines_counts_for_each_tenant():
    rig = Rig()
    assert reserved(rig, "dense", 4000, 12_000) == 4000
    reserved(rig, "plain", 4000, 4000)
    assert reserved(rig, "dense", 2000, 6000) == pytest.approx(6000, rel=0.05)
    assert reserved(rig, "plain", 2000, 2000) == 2000


def test_the_template_around_short_prompts_does_not_inflate_long_ones():
    rig = Rig()
    for _ in range(50):
        reserved(rig, "t", 5, 35)
    assert reserved(rig, "t", 4000, 4030) < 4600
