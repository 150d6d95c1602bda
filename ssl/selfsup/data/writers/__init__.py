"""Images and annotations, in the layouts that other tools import and `readers` reads."""
