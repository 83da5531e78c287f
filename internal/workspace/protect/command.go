package protect

import (
	"path"
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const (
	// maxCommand bounds a command that is parsed. A longer one is only split into words.
	maxCommand = 16 << 10
	// maxNesting bounds commands within commands, and maxDirs the directories that one may change to.
	maxNesting = 4
	maxDirs    = 8
	// unknown stands for an expansion whose value cannot be told.
	unknown = "\x00"
)

var (
	interpreters = lazyregexp.New(`^(\.|source|(ba|da|z|k|a|fi)?sh|pwsh|(python|pypy|perl|ruby|php|lua)[0-9.]*|node(js)?|tsx|ts-node|Rscript|tclsh)$`)
	// wrappers run the command that their arguments make.
	wrappers = strings.Fields("env exec command eval sudo doas nice nohup time timeout xargs busybox npx bun bunx deno uv uvx poetry pipenv bundle pnpm mise direnv")
	// dataPrograms run none of the files that they are given.
	dataPrograms = strings.Fields("git echo printf cat ls grep rm cp mv touch mkdir test [ head tail wc sort diff tee less vi vim nvim nano code")
	scriptName   = lazyregexp.New(`\.(sh|bash|zsh|py|pl|rb|php|lua|[cm]?[jt]s|awk|sed|jq|jar|ps1)$`)
	moduleName   = lazyregexp.New(`^[A-Za-z_][A-Za-z0-9_.]*$`)
)

// certainty says how sure it is that a command runs a file.
type certainty uint8

const (
	// mentioned is an argument, which counts only if there is such a file.
	mentioned certainty = iota
	// searched is one of the places where an interpreter looks for a module.
	searched
	run
)

// commandFiles finds the files that a shell command may run. Relative paths start where the command does.
type commandFiles struct {
	home  string
	dirs  []string
	found map[string]certainty
}

func filesOfCommand(command, home string) map[string]certainty {
	c := &commandFiles{home: home, dirs: []string{"."}, found: map[string]certainty{}}
	c.script(command, 0)
	return c.found
}

func (c *commandFiles) script(text string, depth int) {
	if depth > maxNesting {
		return
	}
	file, err := syntax.NewParser().Parse(strings.NewReader(text[:min(len(text), maxCommand)]), "")
	if err != nil || len(text) > maxCommand {
		for _, word := range strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \t\n;&|()<>'\"`", r) }) {
			c.argument(word)
		}
		return
	}
	syntax.Walk(file, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.Stmt:
			call, ok := node.Cmd.(*syntax.CallExpr)
			if !ok {
				break
			}
			var words []string
			for _, word := range call.Args {
				words = append(words, c.expand(word.Parts))
			}
			for _, redirect := range node.Redirs {
				if redirect.Op == syntax.RdrIn {
					words = append(words, c.expand(redirect.Word.Parts))
				}
			}
			c.call(words, depth)
		case *syntax.Assign:
			if node.Value != nil {
				c.argument(c.expand(node.Value.Parts))
			}
		}
		return true
	})
}

var (
	unescape       = lazyregexp.New(`\\(.)`)
	knownVariables = map[string]string{"HOME": "~", "GIT_DIR": ".git"}
)

// expand returns a word's value, as far as that does not depend on the moment.
func (c *commandFiles) expand(parts []syntax.WordPart) (word string) {
	for _, part := range parts {
		switch part := part.(type) {
		case *syntax.Lit:
			word += unescape.ReplaceAllString(part.Value, "$1")
		case *syntax.SglQuoted:
			word += part.Value
		case *syntax.DblQuoted:
			word += c.expand(part.Parts)
		case *syntax.ParamExp:
			if part.Param != nil && knownVariables[part.Param.Value] != "" {
				word += knownVariables[part.Param.Value]
			} else {
				word += unknown
			}
		default:
			word += unknown
		}
	}
	return word
}

// call takes a program and its arguments.
func (c *commandFiles) call(words []string, depth int) {
	if len(words) == 0 {
		return
	}
	if strings.Contains(words[0], "/") { // Otherwise it is looked for in PATH.
		c.add(words[0], run)
	}
	program, args := path.Base(words[0]), words[1:]
	switch {
	case program == "cd" && len(args) > 0:
		if len(c.dirs) < maxDirs {
			c.dirs = append(c.dirs, c.resolve(args[0])...)
		}
		return
	case slices.Contains(wrappers, program):
		// After the name of some other program, a path is only that one's argument.
		i := slices.IndexFunc(args, isProgram)
		if i >= 0 && depth <= maxNesting && (!strings.Contains(args[i], "/") || !slices.ContainsFunc(args[:i], isOperand)) {
			c.call(args[i:], depth+1)
			return
		}
	case interpreters.MatchString(program):
		c.interpreter(args)
	case program == "go" && len(args) > 0 && args[0] == "run":
		c.interpreter(args[1:])
	}
	for i, arg := range args {
		if name, value, ok := strings.Cut(arg, "="); ok && !strings.Contains(name, " ") {
			arg = value
		}
		// git runs what follows these, as in `git rebase -x` and `git submodule foreach`.
		runByGit := program == "git" && (arg != args[i] || i > 0 && slices.Contains([]string{"-x", "--exec", "run", "foreach"}, args[i-1]))
		switch {
		case runByGit && args[max(i-1, 0)] == "run":
			c.call(args[i:], maxNesting)
			return
		case runByGit && strings.ContainsAny(arg, " ."):
			c.script(arg, depth+1)
		case slices.Contains(dataPrograms, program):
		case interpreters.MatchString(program) && i > 0 && strings.HasPrefix(args[i-1], "-") && strings.HasSuffix(args[i-1], "c"):
			c.script(args[i], depth+1)
		default:
			c.argument(arg)
		}
	}
}

// isProgram picks a wrapper's command from among its own arguments.
func isProgram(word string) bool {
	name := path.Base(word)
	return !strings.Contains(word, "=") &&
		(strings.Contains(word, "/") || interpreters.MatchString(name) || slices.Contains(wrappers, name) || slices.Contains(dataPrograms, name))
}

// isOperand reports whether a word is more than an option, a setting, a number or a wrapper's subcommand.
func isOperand(word string) bool {
	return !strings.HasPrefix(word, "-") && strings.IndexAny(word, "0123456789") != 0 && !strings.Contains(word, "=") && word != "run" && word != "exec"
}

// interpreter finds the script or module among an interpreter's arguments.
func (c *commandFiles) interpreter(args []string) {
	for i, arg := range args {
		switch {
		case arg == "-m" && i+1 < len(args) && moduleName.MatchString(args[i+1]): // Python looks in the current directory first.
			module := strings.ReplaceAll(args[i+1], ".", "/")
			c.add(module+"/__main__.py", searched)
			for ; module != "."; module = path.Dir(module) {
				c.add(module+".py", searched)
				c.add(module+"/__init__.py", searched)
			}
			return
		case len(arg) > 1 && arg[0] == '-' && arg[1] != '-' && strings.HasSuffix(arg, "c"):
			return // The script is the next argument itself.
		case !strings.HasPrefix(arg, "-") && arg != "run":
			if i > 0 && strings.HasPrefix(args[i-1], "-") && !strings.Contains(arg, "/") {
				continue // It may be an option's value. If not, it is still mentioned.
			}
			c.add(arg, run)
			return
		}
	}
}

func (c *commandFiles) argument(word string) {
	if scriptName.MatchString(word) {
		c.add(word, run)
	} else if !strings.HasPrefix(word, "-") {
		c.add(word, mentioned)
	}
}

func (c *commandFiles) add(word string, how certainty) {
	for _, name := range c.resolve(word) {
		if base := path.Base(path.Clean(name)); base != "." && base != ".." && base != "/" && path.Clean(name) != c.home {
			c.found[name] = max(c.found[name], how)
		}
	}
}

// resolve returns the paths that a word may be. An expansion at its start is taken for the top of the worktree,
// as `$PWD` and `$(git rev-parse --show-toplevel)` are.
func (c *commandFiles) resolve(word string) (names []string) {
	if rest, ok := strings.CutPrefix(word, "~/"); ok && c.home != "" {
		word = c.home + "/" + rest
	} else if rest, ok := strings.CutPrefix(word, unknown); ok {
		word = strings.TrimPrefix(rest, "/")
	}
	if word == "" || strings.ContainsAny(word, unknown+"%*") { // git puts a file's name in place of "%f".
		return nil
	}
	if path.IsAbs(word) {
		return []string{word}
	}
	for _, dir := range c.dirs {
		names = append(names, strings.TrimPrefix(dir+"/"+strings.TrimPrefix(word, "./"), "./"))
	}
	return names
}
