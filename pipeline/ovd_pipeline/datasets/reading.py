"""From a dataset's settings to the reader of its format."""

from ovd_pipeline.datasets.formats.coco import read_coco
from ovd_pipeline.datasets.formats.coco_captions import read_coco_captions
from ovd_pipeline.datasets.formats.cvat import read_cvat
from ovd_pipeline.datasets.formats.img2dataset import read_img2dataset
from ovd_pipeline.datasets.formats.label_studio import read_label_studio
from ovd_pipeline.datasets.formats.labelme import read_labelme
from ovd_pipeline.datasets.formats.visual_genome import read_visual_genome
from ovd_pipeline.datasets.formats.voc import read_voc
from ovd_pipeline.datasets.formats.yolo import read_yolo
from ovd_pipeline.datasets.image_files import ImageFinder
from ovd_pipeline.datasets.source import Source
from ovd_pipeline.datasets.spec import Spec


def read_source(spec: Spec, finder: ImageFinder) -> Source:
    path = spec.annotations
    match spec.format:
        case "visual_genome":
            return read_visual_genome(path, needs_coco_ids=bool(spec.lvis_val))
        case "coco_captions":
            return read_coco_captions(path)
        case "webdataset":
            return read_img2dataset(path)
        case "voc":
            return read_voc(path, spec.split, finder)
        case "labelme":
            return read_labelme(path, spec.split, finder)
        case "yolo":
            return read_yolo(path, spec.split, finder, spec.names)
        case "cvat":
            return read_cvat(path, spec.split)
        case "label_studio":
            return read_label_studio(path)
    return read_coco(path)
