"""A sample of each stored format, as a release wrote it. Never edit the samples."""

from pathlib import Path

STORED = Path(__file__).parent
