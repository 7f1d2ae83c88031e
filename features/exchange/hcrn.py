"""HCRN's layout: a file of appearance and one of motion, each with its own order of ids."""

from urllib.parse import quote

import h5py

from reelcache.features.annotations import Annotations
from reelcache.features.exchange import hdf5
from reelcache.features.exchange.incoming import Incoming, one_stage, read_videos
from reelcache.features.exchange.outgoing import Export, integer_ids, write_clips, write_ids

_ARRAYS = {"appearance": "resnet_features", "motion": "resnext_features"}


def read(file: h5py.File, annotations: Annotations) -> Incoming:
    name = "resnet_features" if "resnet_features" in file else "resnext_features"
    array = hdf5.numbers(file, name, 3, 4)
    return read_videos("hcrn", array, one_stage(array), annotations)


def write(export: Export) -> None:
    data = export.data
    stages = [stage for stage in _ARRAYS if stage in data] or list(_ARRAYS)
    features = export.clips(stages, count=8, frames=16)
    ids, numbers = export.stored(data.annotations.media, *stages), integer_ids(export)
    for stage, clips in zip(stages, features, strict=True):
        path = export.folder / f"{quote(data.name, safe='')}_{stage}_feat.h5"
        with hdf5.create_file(path, export.facts(stage)) as file:
            write_ids(file, ids, numbers)
            write_clips(file, _ARRAYS[stage], clips, ids)
