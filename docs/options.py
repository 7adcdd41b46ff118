"""Prints options.md from the parsers."""

import argparse

from bids_mdd.cli import parser, tools


def rows(actions):
    yield "\n| option | meaning |\n|---|---|"
    for action in (action for action in actions if action.help != argparse.SUPPRESS):
        choices = f"{{{','.join(action.choices)}}}" if action.choices else action.dest.upper()
        value = "" if action.nargs == 0 else (action.metavar or choices) + "..." * (action.nargs == "+")
        yield f"| `{' '.join([*action.option_strings[-1:], value]).strip()}` | {action.help} |"


print("# Options\n\nUnderscore spellings, such as `--participant_label`, `--n_cpus` and `--mem_mb`, work too.")
print("`make generated` writes this page from the parsers.")
for group in parser.build_parser()._action_groups:
    print(f"\n## bids-mdd: {group.title}", *rows(group._group_actions), sep="\n")
(commands,) = tools.build_parser()._subparsers._group_actions
for name, command in commands.choices.items():
    own = [action for group in command._action_groups[:2] for action in group._group_actions if action.dest != "help"]
    shared = " It also takes the options under “running”, but for `--dry-run`." * (len(command._action_groups) > 2)
    summary = command.description[0].upper() + command.description[1:]
    print(f"\n## bids-mdd-tools {name}\n\n{summary}.{shared}", *rows(own), sep="\n")
