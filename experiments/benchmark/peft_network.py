"""The encoder in `transformers`, with PEFT's adapters on every dense layer."""

import peft
import transformers
from torch import Tensor, nn

from experiments.benchmark.encoder import CONFIG, RANK
from experiments.benchmark.work import CLASSES


class AdaptedEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.AutoConfig.for_model(**CONFIG, num_labels=CLASSES)
        base = transformers.AutoModelForSequenceClassification.from_config(config)
        options = {"r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
        self.model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **options))
        self.train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens.long(), attention_mask=tokens != 0).logits
