"""SimPO (Meng et al., 2024), which needs no starting model: `--workload examples/simpo.py:SimPO`."""

from dataclasses import dataclass

from torch.nn.functional import logsigmoid

import hpcddp


@dataclass
class SimPO(hpcddp.Llm):
    objective: str = "dpo"  # read pairs, as dpo does
    beta: float = 2.0
    gamma: float = 1.0  # becomes the option --gamma

    def loss_terms(self, predictions):
        chosen, rejected = predictions.pair_means(predictions.log_probs)
        margin = self.beta * (chosen - rejected)
        loss = -logsigmoid(margin - self.gamma)
        return {"loss": predictions.over_pairs(loss), "accuracy": predictions.over_pairs(margin > 0)}
