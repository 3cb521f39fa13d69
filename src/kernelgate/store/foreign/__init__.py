"""Other tools' result formats ↔ runs."""
