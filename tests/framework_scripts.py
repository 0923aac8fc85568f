"""Training scripts in parts, so that any number of the first parts can go into ordinary cells."""

IMPORTS = """
import os, warnings
import accelerate, datasets, lightning, peft, tokenizers, torch, transformers, trl
warnings.simplefilter("ignore")
ON_GPU = torch.cuda.is_available()
OPTIONS = dict(
    per_device_train_batch_size=4, num_train_epochs=1, learning_rate=0.01, use_cpu=not ON_GPU, save_strategy="no"
)
QUIET = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
rows = [{"input_ids": [n] * 4, "labels": [n] * 4} for n in range(32)]

def gpt():
    sizes = dict(n_layer=2, n_head=1, n_embd=16, n_positions=8, vocab_size=40, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

def new_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0} | {str(n): n for n in range(1, 40)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")

def weights(model):
    return [round(weight.double().abs().sum().item(), 5) for weight in model.parameters()]

class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def training_step(self, batch, index):
        self.log("loss", loss := (self.layers(batch) - 1).square().mean(), sync_dist=True)
        return loss
    test_step = training_step
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.1)
"""

_TRAIN = "done = trainer.train()\noutcome = done.global_step, round(done.training_loss, 5), weights(trainer.model)"

# The last part trains, and sets `outcome` to the steps, the loss and the weights. All shuffle, and most have dropout.
SCRIPTS = {
    "Trainer": [
        "transformers.set_seed(1)\nmodel = gpt()",
        "arguments = transformers.TrainingArguments('out', fp16=ON_GPU, **OPTIONS)",
        "trainer = transformers.Trainer(model, arguments, train_dataset=rows)",
        _TRAIN,
    ],
    "SFTTrainer": [
        "transformers.set_seed(2)\nmodel, tokenizer = gpt(), new_tokenizer()\n"
        "texts = datasets.Dataset.from_dict({'text': [f'{n} {n + 1} {n + 2}' for n in range(1, 33)]})",
        # In half precision its loss needs a kernel that the simulated GPUs lack.
        "arguments = trl.SFTConfig('out', bf16=False if ON_GPU else None, **OPTIONS)",
        "lora = peft.LoraConfig(task_type='CAUSAL_LM', fan_in_fan_out=True)\n"
        "trainer = trl.SFTTrainer(model, arguments, train_dataset=texts, processing_class=tokenizer, peft_config=lora)",
        # Triton does not run on the simulated GPUs.
        f"trl.kernels.chunked_logprob._TRITON_AVAILABLE &= 'SIMULATED_GPU_MAIL' not in os.environ\n{_TRAIN}",
    ],
    "accelerate": [
        "accelerate.utils.set_seed(3)\nmodel = torch.nn.Linear(4, 1)\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.1)\n"
        "loader = torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True)",
        "seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)\n"
        "accelerator = accelerate.Accelerator(\n"
        "    mixed_precision='fp16' if ON_GPU else 'no', gradient_accumulation_steps=2, dataloader_config=seedable\n)",
        "model, optimizer, loader = accelerator.prepare(model, optimizer, loader)",
        "steps = 0\nfor x in loader:\n    with accelerator.accumulate(model):\n"
        "        accelerator.backward(loss := (model(x) - 1).square().mean())\n"
        "        optimizer.step(); optimizer.zero_grad(); steps += accelerator.sync_gradients\n"
        "outcome = steps, round(loss.item(), 5), weights(model)",
    ],
    "Lightning": [
        "lightning.seed_everything(4)\nmodel = Regressor()\n"
        "loader = torch.utils.data.DataLoader(torch.randn(32, 4), 4, shuffle=True)",
        "trainer = lightning.Trainer(devices='auto' if ON_GPU else 2, max_epochs=1, **QUIET)",
        "trainer.fit(model, loader)\n"
        "outcome = trainer.global_step, round(trainer.callback_metrics['loss'].item(), 5), weights(model)",
    ],
}
