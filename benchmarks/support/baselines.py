"""In-process baselines: the original handlers' method, on plain transformers."""

import torch
import transformers as hf


class LanguageModel:
    def __init__(self, path: str, device: str = "cpu", dtype: str = "float32", nf4: bool = False) -> None:
        options: dict = {"dtype": dtype, "device_map": device}
        if nf4:
            options["quantization_config"] = hf.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        self.model = hf.AutoModelForCausalLM.from_pretrained(path, **options)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(path)

    def _encode_chat(self, content: str):
        messages = [{"role": "user", "content": content}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return inputs.to(self.model.device)

    def generate(self, content: str, max_new_tokens: int, **options) -> int:
        """Generate a reply to the user message `content`, and return its token count."""
        inputs = self._encode_chat(content)
        output_ids = self.model.generate(**inputs, max_new_tokens=max_new_tokens, **options)
        return output_ids.shape[1] - inputs.input_ids.shape[1]

    def complete_with_logprobs(self, prompt: str, max_new_tokens: int) -> int:
        """Generate exactly `max_new_tokens` tokens with their top 5 log probabilities, and return their count."""
        options = {
            "max_new_tokens": max_new_tokens,
            "min_new_tokens": max_new_tokens,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        output = self.model.generate(**self.tokenizer(prompt, return_tensors="pt"), **options)
        return len(torch.cat(output.logits).log_softmax(1).topk(5).values.tolist())

    @torch.inference_mode()
    def compute_prompt_logprobs(self, texts: list[str]) -> int:
        """Compute the top 5 log probabilities at each position of each text, and return the text count."""
        for text in texts:
            self.model(**self.tokenizer(text, return_tensors="pt")).logits[0].log_softmax(1).topk(5).values.tolist()
        return len(texts)

    def run_mc_passes(self, content: str, pass_count: int, max_new_tokens: int, dropout_rate: float) -> int:
        """Sample `pass_count` replies sequentially with dropout on the attention layers, and return `pass_count`."""

        def apply_dropout(_module, inputs):
            return torch.nn.functional.dropout(inputs[0], dropout_rate)

        hooks = [
            module.register_forward_pre_hook(apply_dropout)
            for name, module in self.model.named_modules()
            if "self_attn." in name
        ]
        for _ in range(pass_count):
            self.generate(content, max_new_tokens, do_sample=True, temperature=0.7, top_p=0.9)
        for hook in hooks:
            hook.remove()
        return pass_count

    @torch.inference_mode()
    def compute_last_logits(self, contents: list[str]) -> int:
        """Run one forward pass for each message, which on a CPU is faster than a padded batch. Return the count."""
        for content in contents:
            self.model(**self._encode_chat(content)).logits[0, -1]
        return len(contents)

    @torch.inference_mode()
    def compute_yes_probabilities(self, prompts: list[str]) -> list[float]:
        """Return P(yes) by Qwen3-Reranker's published recipe: left-padded batches, and logits at every position."""
        answer_ids = [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("yes", "no")]
        probabilities = []
        for start in range(0, len(prompts), 32):
            inputs = self.tokenizer(prompts[start : start + 32], padding=True, padding_side="left", return_tensors="pt")
            logits = self.model(**inputs.to(self.model.device)).logits[:, -1, answer_ids]
            probabilities += logits.float().softmax(1)[:, 0].tolist()
        return probabilities

    @torch.inference_mode()
    def compute_margins(self, prompts: list[str]) -> list[float]:
        """Return the YES logit minus the NO logit of each prompt, with one forward pass for each."""
        answer_ids = [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("YES", "NO")]
        margins = []
        for prompt in prompts:
            inputs = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
            yes, no = self.model(**inputs, logits_to_keep=1, use_cache=False).logits[0, -1, answer_ids].tolist()
            margins.append(yes - no)
        return margins

    def get_mean_token_count(self, prompts: list[str]) -> float:
        return sum(map(len, self.tokenizer(prompts).input_ids)) / len(prompts)
