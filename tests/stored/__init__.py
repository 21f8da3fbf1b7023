"""What each format version left on disk or in the keeper. These files are never edited."""

from pathlib import Path

STORED = Path(__file__).parent
