import lightning
import pytest
import torch

import perfmodel
from perfmodel.runs import store
from perfmodel.spec.run import speed_label

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|deprecated)")


class Module(lightning.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch, index):
        loss = self.loss(self.model, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def language_loss(model, batch):
    return model(batch, labels=batch).loss


def fit(module, samples, callback, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, callbacks=[callback], **quiet, **options
    )
    loader = torch.utils.data.DataLoader(samples, batch_size=2)
    trainer.fit(module, loader, loader)
    return trainer


def test_a_transformers_model_inside_a_lightning_module_is_checked_and_recorded(tiny_llama):
    callback = perfmodel.LightningCallback()
    samples = torch.ones(12, 16, dtype=torch.long)
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2}
    fit(Module(tiny_llama(), language_loss), samples, callback, **options)
    assert callback.watch.answer.verdict == "fits"
    (row,) = store.load()
    training = row.job.training
    assert (training.seq_len, training.micro_batch, training.grad_accum) == (16, 2, 2)
    assert (training.precision, training.optimizer_impl) == ("bf16-amp", "fused")
    assert (row.job.hardware.gpu, row.metadata["steps"], row.set_aside) == ("cpu", 6, {})
    assert speed_label(row) > 0


def test_an_oom_inside_lightning_is_stored(tiny_llama):
    module = Module(tiny_llama(), lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    samples = torch.ones(4, 16, dtype=torch.long)
    with pytest.raises(RuntimeError, match="allocate"):
        fit(module, samples, perfmodel.LightningCallback(), num_sanity_val_steps=0)
    (row,) = store.load()
    assert (row.measured.outcome, row.job.training.seq_len) == ("oom", 16)


def test_another_modules_training_step_is_traced_and_stopped_if_too_large():
    def module():
        return Module(torch.nn.Conv2d(3, 8, 3), lambda net, batch: net(batch[0]).square().mean())

    samples = [(torch.ones(3, 32, 32), 0)] * 4
    callback = perfmodel.LightningCallback()
    trainer = fit(module(), samples, callback)
    assert (callback.watch.answer.support, trainer.global_step) == ("far", 4)
    assert trainer.callback_metrics["loss"].item() > 0
    with pytest.raises(perfmodel.WillNotFit):
        fit(module(), samples, perfmodel.LightningCallback(gpu="T4", micro_batch=1 << 20))
    assert store.load() == []


class AdamW4bit(torch.optim.AdamW):
    """Stands in for torchao's, which is told by its name."""


@pytest.mark.parametrize("optimizer", ["adamw-4bit", "muon"])
def test_a_4_bit_adamw_is_known_and_so_is_muon_beside_an_adamw(tiny_llama, optimizer):
    class Manual(Module):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(self.model, batch))
            for each in self.trainer.strategy._lightning_optimizers:
                each.step()

        def configure_optimizers(self):
            if optimizer == "adamw-4bit":
                return AdamW4bit(self.parameters())
            matrices = [p for p in self.model.model.layers.parameters() if p.ndim == 2]
            return torch.optim.Muon(matrices), torch.optim.AdamW(self.model.lm_head.parameters())

    module, callback = Manual(tiny_llama(), language_loss), perfmodel.LightningCallback()
    module.automatic_optimization = False
    fit(module, torch.ones(12, 16, dtype=torch.long), callback)
    row = callback.watch.stored
    assert (row.job.training.optimizer, row.set_aside) == (optimizer, {})
