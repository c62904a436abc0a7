"""From a directory to candidate `CaseFiles`: layouts, file roles and the description."""
