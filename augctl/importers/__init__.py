"""Convert the exports of scanners and annotation tools to a dataset. `detection.py` lists the formats."""
