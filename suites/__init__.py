"""The bundled operators' input makers, work counts and peers, which manifest.toml names."""
