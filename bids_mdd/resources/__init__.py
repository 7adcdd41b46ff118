"""Templates and atlases, read from installed packages."""
