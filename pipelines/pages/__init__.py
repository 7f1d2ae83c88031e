"""Self-contained HTML pages: a dataset, a run's report, and the answer to one question."""

from reelcache.pipelines.pages.cases import write_answer
from reelcache.pipelines.pages.dataset_page import show
from reelcache.pipelines.pages.run_page import report

__all__ = ["report", "show", "write_answer"]
