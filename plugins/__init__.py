"""One declarative file per architecture. Each defines `PLUGIN`."""
