"""AOTInductor libraries and packages."""
