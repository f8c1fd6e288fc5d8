"""Narrows the loops with which some templates search the whole history again at each turn.

A thousand calls cost those millions of steps. Each loop here keeps its body, and skips only the messages for
which that does nothing, so the text is the same. It relies on no two calls having one id. A loop that is
written in another way is left as it is.
"""

import re

# Goes before a template that is changed, and reads the history once.
_INDEX = """
{%- set scan = namespace(callers=[], counts=[], count=0, last_caller=[], caller=-1, run=0, reach=2,
                         reply=none, reply_revindex=messages | length) -%}
{%- for each in messages -%}
  {%- set _ = scan.last_caller.append(scan.caller) -%}
  {%- set scan.run = scan.run + 1 if each.role == 'tool' else 0 -%}
  {%- set scan.reach = [scan.reach, scan.run + 2] | max -%}
  {%- if each.tool_calls -%}
    {%- set scan.caller = loop.index0 -%}
    {%- for call in each.tool_calls -%}
      {%- set _ = scan.callers.append([call.id or '', [each]]) -%}
      {%- set _ = scan.counts.append([call.id or '', scan.count]) -%}
    {%- endfor -%}
    {%- set scan.count = scan.count + each.tool_calls | length -%}
  {%- elif each.role == 'assistant' -%}
    {%- set scan.reply = each -%}
    {%- set scan.reply_revindex = loop.revindex -%}
  {%- endif -%}
{%- endfor -%}
{%- set scan.callers = dict(scan.callers) -%}
{%- set scan.counts = dict(scan.counts) %}
"""


def _loop(outline: str) -> re.Pattern[str]:
    """In an outline a space is any spacing, `;` is the gap between two tags, and `…` is part of one tag."""
    spelled = outline.replace(" ", r"\s*").replace(";", r"-?[%}]\}\s*\{[%{]-?")
    return re.compile(spelled.replace("…", r"(?:(?!\bor\b|[%}]\}).)*?"))


# Each pattern's group `old` is replaced.
_LOOPS = {
    # The name of a result's call (Inkling, Muse, Solar).
    _loop(
        r"for \w+ in (?P<old>messages) ; if …tool_calls… ; for \w+ in …tool_calls… ;"
        r" if …\.id == (?P<id>[\w.]+)\s… ;…\.function\.name ; endif ; endfor ; endif ; endfor"
    ): r"scan.callers.get(\g<id> or '', [])",
    # The number of a result's call (Cohere).
    _loop(
        r"set counter = namespace\(value=(?P<old>0\)(?P<between> ; set tool_call_id_seen =… ;"
        r" for msg in )messages) ; if msg\.tool_calls ; for tool_call in msg\.tool_calls ;"
        r" if tool_call\.id == tool_call_id and not"
    ): r"scan.counts.get(tool_call_id or '', 0))\g<between>scan.callers.get(tool_call_id or '', [])",
    # The results that follow (Cohere, Kimi K3, Gemma 4). `reach` is more than the longest run of them.
    _loop(
        r"for msg in messages\[loop\.index0 \+ 1:(?P<old>)\] ; if msg\.role \| lower == 'tool' %\}"
        r"(?s:.{0,200}?)else ; break"
    ): "loop.index0 + scan.reach",
    _loop(
        r"for candidate in messages\[loop\.index0:(?P<old>)\] ;"
        r" if candidate is not mapping or candidate\.role != 'tool' ; break"
    ): "loop.index0 + scan.reach",
    _loop(
        r"for k in range\(loop\.index0 \+ 1, (?P<old>loop_messages \| length)\) ; if ns_tool_scan\.stopped ;"
        r" elif loop_messages\[k\]\['role'\] != 'tool' ; set ns_tool_scan\.stopped = true"
    ): r"[\g<old>, loop.index0 + scan.reach] | min",
    # The turn before them (Gemma 4, DeepSeek V3.2).
    _loop(
        r"for j in range\(loop\.index0 - 1, (?P<old>-1), -1\) ; if not prev_nt\.found ;"
        r" if loop_messages\[j\]\['role'\] != 'tool' ; set prev_nt\.role =… ; set prev_nt\.found = true"
    ): "[-1, loop.index0 - scan.reach] | max",
    _loop(
        r"(?P<old>for prev_msg in messages ; if prev_msg\['role'\] == 'assistant' and"
        r" prev_msg\['tool_calls'\] and loop\.index0 < outer_index ;"
        r" set assistant_idx\.value = loop\.index0 ; endif ; endfor)"
    ): "set assistant_idx.value = scan.last_caller[outer_index]",
    # Whether a reply comes later (gpt-oss).
    _loop(
        r"for future_message in (?P<old>loop_messages\[loop\.index:\]) ;"
        r""" if future_message\.role == 'assistant' and "tool_calls" not in future_message ;"""
        r" set future_final_message\.found = true ; endif ; endfor"
    ): "([scan.reply] if scan.reply_revindex < loop.revindex else [])",
    # Not a search, but a copy of all the text so far for each piece that is added (Reka).
    _loop(
        r"for idx in range\(start_idx, messages\|length\) -%\}(?P<old>) \{%- set message = messages\[idx\]"
        r"(?=(?s:.*)\{\{- ns\.out -\}\} \Z)"
    ): "{{- ns.out -}}{%- set ns.out = '' -%}",
}


def narrowed(source: str) -> str:
    changed = source
    for loop, new in _LOOPS.items():
        for found in reversed([*loop.finditer(changed)]):
            changed = changed[: found.start("old")] + found.expand(new) + changed[found.end("old") :]
    return source if changed == source else _INDEX.lstrip() + changed
