"""Which flow of a band goes next."""
