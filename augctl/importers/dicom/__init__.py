"""DICOM series with RTSTRUCT and SEG. `export.py` is the entry point. All coordinates are RAS, in mm."""
