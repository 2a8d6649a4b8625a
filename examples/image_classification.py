"""Name what a picture shows, with a ResNet that Optimum exports. The argument is an image file."""

import sys

from optimum.onnxruntime import ORTModelForImageClassification
from PIL import Image
from transformers import AutoImageProcessor

import qnn_ep

MODEL = "microsoft/resnet-50"

qnn_ep.register()
processor = AutoImageProcessor.from_pretrained(MODEL)
model = ORTModelForImageClassification.from_pretrained(
    MODEL, export=True, provider=qnn_ep.get_ep_name()
)

pixels = processor(Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt")
print(model.config.id2label[model(**pixels).logits.argmax().item()])
