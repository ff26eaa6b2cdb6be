"""The bundled space files."""
