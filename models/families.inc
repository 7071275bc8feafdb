// One line for each folder that defines a family, as `Family lockstep::FOLDER::Definition()`.
LOCKSTEP_FAMILY(gpt2)
LOCKSTEP_FAMILY(llama)
LOCKSTEP_FAMILY(mistral)
LOCKSTEP_FAMILY(qwen2)
LOCKSTEP_FAMILY(qwen3)
LOCKSTEP_FAMILY(gemma3)
LOCKSTEP_FAMILY(smollm3)
