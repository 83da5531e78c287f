package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// prepare gives every command what all of them share.
func prepare(commands []*cli.Command) {
	for _, command := range commands {
		command.Flags = append(command.Flags, configFlag())
		command.OnUsageError = usageError
		if len(command.Subcommands) == 0 {
			command.HideHelpCommand = true // "help" and "h" may be arguments
		} else if command.Action == nil {
			command.Action = unknownCommand
		}
		prepare(command.Subcommands)
	}
}

func usageError(c *cli.Context, err error, _ bool) error {
	return &exitError{statusUsage, fmt.Errorf("%w; see %q", err, c.Command.HelpName+" --help")}
}

// usagef returns an error for a command line that makes no sense.
func usagef(c *cli.Context, format string, args ...any) error {
	return usageError(c, fmt.Errorf(format, args...), false)
}

func unknownCommand(c *cli.Context) error {
	if c.Args().Present() {
		return usagef(c, "unknown command %q", c.Args().First())
	}
	return cli.ShowSubcommandHelp(c)
}

// flagsFirst moves a command's flags before its arguments. The parser stops at
// the first argument, while people write "policy check example.com --json".
func flagsFirst(app *cli.App, args []string) []string {
	commands, flags := app.Commands, app.Flags
	var front, operands []string
	name := ""
	for i := 0; i < len(args); i++ {
		arg := args[i]
		sub := slices.IndexFunc(commands, func(c *cli.Command) bool { return c.HasName(arg) })
		switch {
		case i == 0:
			front = append(front, arg)
		case arg == "--" && (name == "run" || name == "exec"): // These need to know where it was.
			return slices.Concat(front, []string{"--"}, operands, args[i:])
		case name == "exec" && len(operands) == 1 && !strings.HasPrefix(arg, "-"): // The flags that follow are the command's.
			return slices.Concat(front, []string{"--"}, operands, []string{"--"}, args[i:])
		case arg == "--":
			return slices.Concat(front, []string{"--"}, operands, args[i+1:])
		case len(arg) > 1 && arg[0] == '-':
			front = append(front, arg)
			if takesValue(flags, strings.TrimLeft(arg, "-")) {
				i++
				if i == len(args) {
					return front // so that the parser says what is missing
				}
				front = append(front, args[i])
			}
		case sub >= 0 && len(operands) == 0:
			front = append(front, arg)
			name, commands, flags = arg, commands[sub].Subcommands, commands[sub].Flags
		default:
			operands = append(operands, arg)
		}
	}
	return append(front, operands...)
}

func takesValue(flags []cli.Flag, name string) bool {
	return slices.ContainsFunc(flags, func(f cli.Flag) bool {
		documented, ok := f.(cli.DocGenerationFlag)
		return ok && documented.TakesValue() && slices.Contains(f.Names(), name)
	})
}
