"""Feature extractors behind one contract. `BACKBONES` imports each file here."""
