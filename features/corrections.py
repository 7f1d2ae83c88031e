"""The former name of `legacy.models.check_models`."""

from reelcache.features.store.legacy.models import check_models as check_rows

__all__ = ["check_rows"]
