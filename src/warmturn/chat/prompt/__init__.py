"""Renders a conversation into a prompt with the model's chat template, and finds its marks.

template.py           the entry: adapts a conversation to what the template accepts, and renders it
source.py             finds the template in the checkpoint, or reads the user's file
adapting/             changes a history as little as its template needs
system_messages.py    keeps a mid-conversation system message where the client put it
prefill.py            ends the prompt inside the last message, for the reply to continue it
clock.py              decides which date the template is given
sampled_markers.py    decides which markers in an earlier reply the model sampled as tokens
guard.py              stops a rendering that is abandoned, cannot fit, or does not end
renderer.py           gives the template its variables, and stamps the markers that it writes
fields.py             writes a message in the form that the template reads
image_tags.py         stands for images in a message's text, up to its rendering
images.py             writes the images' placeholders into the rendered text
compiled.py           runs the template's Jinja in counted steps that can be interrupted
runs.py               the state of one run of that
loop_inputs.py        finds all that one of a template's outermost loops can depend on
resuming.py           skips the passes of such a loop that an earlier turn has made
loops.py              rewrites the Jinja loops that take quadratic time
outline.py            finds where each message lies in the rendered text
marks.py              finds the places where a later prompt may diverge, which are worth a snapshot
sampling_defaults.py  reads the checkpoint's default sampling settings
"""
