"""Reading networks' outputs, from memory or from files of any size.

loading, sets          from whatever users pass to one table, or to several under their names
table                  a data set: its rows, its chunks and its checked arrays
store                  what every kind of table supplies, and how a bad cell is reported
concept_columns        which columns hold a concept
output                 one concept's array, and the checks that it must pass
numbers                which columns hold a number, and their checks
implied, declarations  the concepts that a table's columns imply; all that `init` declares for it
layout, lengths        what the columns' names mean, and how many rows they have
arrays, series         any column as a tensor; `array_checks` finds the bad cell in one
shards, formats/       a table in files, and a reader for each format
mapping                a function over chunks, here or on a Dask cluster
scenes, boxes          a table of images, and their boxes; `box_formats` reads COCO, YOLO and VOC
ranges                 consecutive ranges, such as the boxes of each image
head                   a classifier's last layer
writing                scores and data sets, written batch by batch; `writing_arrays` for archives
"""

from mlnood.data.arrays import as_tensor
from mlnood.data.box_formats import detections
from mlnood.data.evidence import Evidence
from mlnood.data.head import Head
from mlnood.data.loading import as_table, load
from mlnood.data.output import Output
from mlnood.data.scenes import Scenes
from mlnood.data.sets import named_sets
from mlnood.data.table import Table
from mlnood.data.writing import carried, write

__all__ = [
    "Evidence",
    "Head",
    "Output",
    "Scenes",
    "Table",
    "as_table",
    "as_tensor",
    "carried",
    "detections",
    "load",
    "named_sets",
    "write",
]
