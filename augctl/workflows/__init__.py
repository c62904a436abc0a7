"""End-to-end workflows: planning a run, writing it, replaying it, and rendering samples in memory."""
