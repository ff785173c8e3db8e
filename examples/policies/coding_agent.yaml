# yaml-language-server: $schema=../../docs/policy.schema.json
# Forbids destructive shell commands, whichever coding agent runs them. See docs/guides/files-and-coding-agents.md.
tools:
  # Claude Code, SWE-agent and mini-swe-agent.
  Bash|bash: &shell
    arguments:
      command: &safe
        not:
          description: a destructive command
          anyOf:
            - &dangerous
              type: string
              anyOf:
                - pattern: '(^|[^\w.-])rm\s+([^;&|\n]*\s)?(-[dirRIv]*[rRf]|--recursive|--force)'
                - pattern: '(^|[;&|(\n"''])\s*(sudo|mkfs[.\w]*|shutdown|reboot)\s'
                - pattern: '\bgit\s[^;&|\n]*\b(push\s([^;&|\n]*\s)?(-f|--force)(\s|$|["''])|reset\s+--hard|clean\s+-\w*f)'
                - pattern: '\b(curl|wget)\s[^;\n]*\|\s*(ba|z)?sh\b'
                - pattern: '\bdd\s[^;&|\n]*\bof=/dev/(sd|nvme|disk|vd|xvd)'
            # A command may also be a list: a shell with its script, or a program with its arguments.
            - {type: array, contains: *dangerous}
            - type: array
              anyOf:
                - prefixItems: [{pattern: '(^|/)(sudo|mkfs[.\w]*|shutdown|reboot)$'}]
                  minItems: 1
                - allOf:
                    - contains: {pattern: '(^|/)rm$'}
                    - contains: {pattern: '^(-[dirRIv]*[rRf]|--recursive|--force)'}
                - allOf: [contains: {const: push}, contains: {enum: [-f, --force]}]
                - allOf: [contains: {const: reset}, contains: {const: --hard}]
                - allOf: [contains: {const: clean}, contains: {pattern: '^-\w*f'}]
                - contains: {pattern: '^of=/dev/(sd|nvme|disk|vd|xvd)'}

  # Gemini CLI.
  run_shell_command: *shell

  # OpenHands.
  execute_bash|terminal: *shell

  # Codex: its shells, its terminal, what is typed into that, and its scripts that call tools.
  shell|shell_command|local_shell|container.exec: *shell
  exec_command:
    arguments: {cmd: *safe}
  write_stdin:
    arguments:
      chars: {type: [string, "null"], not: *dangerous}
  exec:
    arguments: {input: *safe}

  # Terminus.
  bash_command:
    arguments: {keystrokes: *safe}
