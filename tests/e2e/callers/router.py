"""A caller's own module, which hides Sluice's package of the same name from the scripts here."""

OWNER = "the caller"
