"""Rank sentences by their likeness to a question, with fastembed."""

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

import qnn_ep

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (
    "The train leaves at noon.",
    "A kitten needs meat, and is fond of fish.",
    "Rain is likely in the north of the country for most of next week.",
)

qnn_ep.register()
TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), dim=384)
model = TextEmbedding(MODEL, providers=[qnn_ep.get_ep_name()])

question, *vectors = model.embed(["What do cats eat?", *SENTENCES], batch_size=1)
for score, sentence in sorted(zip(vectors @ question, SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
