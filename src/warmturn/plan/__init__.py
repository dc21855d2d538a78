"""Sizes a model for the simulator from its config alone, whether or not warmturn serves it.

Start at `planner.plan_model`. No checkpoint's code is run, and no weights are read.

- planner.py: puts the model, its types and its GPUs together
- source.py: finds and reads the files
- plan.py: the result, with the device budget and its description
- split.py: the state on each GPU, and the scratch buffers of `--layer-split`
- gpus.py: the presets of `--gpu`
- architecture.py: a whole model: its state and its weights
- config.py: finds the text model's fields and family, and refuses fields that are not understood
- fields.py: reads one field, under any of its names
- families.py: the families that are known, and what their configs leave unsaid
- layer_types.py: which kind of layer stands where
- attention.py, recurrent.py: each kind's state and weights. mixer.py has what they share
- attention_fields.py: reads the sizes of an attention layer
- feed_forward.py: the weights of the MLPs and experts
- kv_types.py: the bytes of each `--kv-cache-dtype`
- quantization.py: the bits of each weight, and the KV type, that a checkpoint declares
"""
