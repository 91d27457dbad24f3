"""One reader per file format. Each takes a `ByteSource` and the table's settings, and returns a `RawTable`."""
