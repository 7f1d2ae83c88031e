"""The names of COCO's object categories."""

# By COCO's own ids, which torchvision predicts. Those that were never annotated are "N/A".
NAMES_BY_ID = (  # noqa: SIM905
    "background,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,"
    "fire hydrant,N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,"
    "zebra,giraffe,N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,"
    "sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,"
    "wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,"
    "pizza,donut,cake,chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,"
    "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,"
    "vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")
# Numbered without gaps, as detectron2 predicts them.
NAMES = [name for name in NAMES_BY_ID[1:] if name != "N/A"]
