package protect

import (
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/beneath"
	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

const gitFilePrefix = "gitdir: "

var (
	validHead = lazyregexp.New(`^(ref: refs/[^\x00-\x20\x7f~^:?*\[\\]+|[0-9a-f]{40}|[0-9a-f]{64})\n?$`)
	// A merge strategy is a program's name, and with a slash its path.
	builtInStrategy   = lazyregexp.New(`^(ort|recursive|resolve|octopus|ours|subtree)\n?$`)
	inertOption       = lazyregexp.New(`^(\[options\]|\t[a-z-]+ = [A-Za-z0-9=-]*)$`)
	inertApplyOptions = lazyregexp.New(`^( ?'(--(ignore-whitespace|ignore-space-change|reject|whitespace=[a-z-]+)|-[pC][0-9]+)')*\n?$`)
	inertCommands     = strings.Fields("pick p revert reword r edit e squash s fixup f break b drop d label l reset t merge m update-ref u noop")
)

// Approve judges the content of a file of a judged class other than Config. If it is safe, Approve
// returns what to write on the host, and from then on guards whatever that points to.
func (r *Rules) Approve(name string, class Class, content []byte) ([]byte, bool) {
	text, dir := string(content), r.abs(path.Dir(name))
	switch class {
	case Head:
		return content, validHead.MatchString(text) && !strings.Contains(text, "..")
	case Todo:
		return content, isInertTodo(foldedNames(path.Base(name))[0], text)
	case GitFile:
		pointer, ok := strings.CutPrefix(text, gitFilePrefix)
		if target, found := r.place(dir, pointer); ok && found && r.claim(target, dir) {
			return []byte(gitFilePrefix + relative(dir, target) + "\n"), true
		}
	case CommonDir:
		// git asks for no HEAD in the directory that this names, so removing one must not unguard it.
		target, found := r.place(dir, text)
		if own, _ := r.local(target); found && r.isFormed(own) && r.claim(target, worktreesOf(dir)...) {
			r.Known.GitDirs[key(target)] = true
			return []byte(relative(dir, target) + "\n"), true
		}
	}
	return nil, false
}

func worktreesOf(gitDir string) []string {
	if strings.HasSuffix(key(gitDir), "/.git") {
		return []string{gitDir, path.Dir(gitDir)}
	}
	return []string{gitDir}
}

func isInertTodo(base, text string) bool {
	switch base {
	case "strategy":
		return builtInStrategy.MatchString(text)
	case "merge_rr":
		return text == ""
	case "apply-opt":
		return inertApplyOptions.MatchString(text)
	}
	for line := range strings.Lines(text) {
		words := strings.Fields(line)
		switch {
		case len(words) == 0:
		case base == "opts":
			if !inertOption.MatchString(strings.TrimSuffix(line, "\n")) || words[0] == "strategy" && !builtInStrategy.MatchString(words[len(words)-1]) {
				return false
			}
		// The comment character can be configured, but git takes no line that starts with "#" for a command.
		case words[0][0] != '#' && !slices.Contains(inertCommands, words[0]):
			return false
		}
	}
	return true
}

// relative spells a path in the one way that means the same to the guest and to the host.
func relative(dir, target string) string {
	rel, _ := filepath.Rel(dir, target) // Both are absolute.
	return rel
}

// place returns the host path of the directory that the guest means by a line in dir, if that is in
// the workspace, not hidden, and reached without a link.
func (r *Rules) place(dir, line string) (string, bool) {
	line = strings.TrimSuffix(line, "\n")
	if line == "" || path.Clean(line) != strings.TrimSuffix(line, "/") || strings.ContainsAny(line, "\x00\r\n") {
		return "", false
	}
	abs := path.Join(dir, line)
	if path.IsAbs(line) {
		if !beneath.Within(line, r.Guest) {
			return "", false
		}
		abs = r.abs(line[len(r.Guest):])
	}
	name, ok := r.local(abs)
	if !ok || r.IsHidden(name, unix.S_IFDIR) || strings.ContainsAny(name, "\r\n") {
		return "", false
	}
	info, err := r.files.Stat(name)
	return abs, err == nil && info.IsDir()
}

// claim pins a directory that git is about to be pointed to. Hooks will then run from new worktrees,
// so it also protects the relative hooks paths there, and fails if the guest has got to one first.
func (r *Rules) claim(target string, worktrees ...string) bool {
	var hooks []string
	for _, dir := range worktrees {
		for value := range r.Known.Hooks {
			lexical := path.Join(dir, value)
			name, inside := r.local(lexical)
			if r.follow(from(dir, value)) != lexical {
				return false
			}
			// Only a path that has always been protected can have nothing of the guest's.
			if always, _ := r.matches(foldedNames(name), unix.S_IFDIR); !inside || always == Protected || r.movedHooks[key(lexical)] {
				continue
			}
			if _, err := r.files.Stat(name); !beneath.Absent(err) {
				return false
			}
			hooks = append(hooks, lexical)
		}
	}
	for _, abs := range hooks {
		r.Known.Targets[key(abs)] = true
	}
	r.pin(target)
	return true
}
