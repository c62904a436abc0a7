"""The HTML report. `page` writes it from a `Subject`, which `subjects` loads from DATA or OUT."""
