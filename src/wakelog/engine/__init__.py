"""Running workflows against their record. docs/architecture.md is the map."""
