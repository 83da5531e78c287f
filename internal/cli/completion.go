package cli

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

// The scripts are static. The library's own would run the half-typed command with a flag added.
var completionScripts = map[string]string{
	"bash": `_agentbox() {
	local command="" word words
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}" ""; do
		case "$command $word" in %[1]s) command="$command $word" ;; esac
	done
	case $command in
%[2]s	esac
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}")
}
complete -o default -F _agentbox agentbox
`,
	"zsh": `#compdef agentbox
local command="" word
for word in ${words[2,CURRENT-1]}; do
	case "$command $word" in %[1]s) command="$command $word" ;; esac
done
() {
	local words
	case $command in
%[2]s	esac
	word=$words
}
compadd -- ${=word} || _files
`,
}

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:      "completion",
		Usage:     "print the completion script for a shell",
		ArgsUsage: "bash|zsh|fish",
		Action: func(c *cli.Context) (err error) {
			script, known := completionScripts[c.Args().First()]
			switch {
			case c.NArg() == 1 && known:
				paths, cases := completionCases("", c.App.VisibleCommands(), c.App.VisibleFlags())
				script = fmt.Sprintf(script, strings.Join(paths[1:], " | "), cases)
			case c.NArg() == 1 && c.Args().First() == "fish":
				script, err = c.App.ToFishCompletion()
			default:
				return usagef(c, "name one shell: bash, zsh or fish")
			}
			fmt.Fprint(c.App.Writer, script)
			return err
		},
	}
}

// completionCases returns the quoted path of a command and of each beneath it, and for each a branch
// of a case statement that sets the words which may follow.
func completionCases(path string, commands []*cli.Command, flags []cli.Flag) (paths []string, cases string) {
	var words []string
	paths = []string{`"` + path + `"`}
	for _, command := range commands {
		if command.Name == "help" {
			continue
		}
		words = append(words, command.Name)
		morePaths, moreCases := completionCases(path+" "+command.Name, command.VisibleCommands(), command.VisibleFlags())
		paths, cases = append(paths, morePaths...), cases+moreCases
	}
	for _, flag := range flags {
		if name := flag.Names()[0]; len(name) > 1 {
			words = append(words, "--"+name)
		} else {
			words = append(words, "-"+name)
		}
	}
	return paths, fmt.Sprintf("\t%s) words=\"%s\" ;;\n", paths[0], strings.Join(words, " ")) + cases
}
