"""PACS's tasks and baselines, and CF-PACR around them."""
