package protect

import (
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitconfig"
)

// MaxConfigChanges is more than any git command makes to a configuration at once.
const MaxConfigChanges = 256

// Verdict says what becomes of a change to a key of git's configuration.
type Verdict uint8

// The verdicts, from the most lenient.
const (
	WriteThrough Verdict = iota
	GuestOnly            // it counts in the guest, and is not offered to the host
	Hold
)

var (
	boolean     = lazyregexp.New(`^(true|false)$`)
	subsection  = lazyregexp.New(`^[^\x00-\x20\x7f\\":]*$`)
	worktreeKey = gitconfig.Key{Section: "core", Name: "worktree"}

	// preferences match the [gitconfig.Key.Kind] of keys that say how someone likes to work, and who they are. The
	// guest's must not become the host's, whose commits would then be by the guest, or have other line endings.
	preferences = lazyregexp.New(`^((user|author|committer|advice|am|apply|blame|checkout|clean|color|column|commit|feature|format|gc|grep|gui|` +
		`i18n|index|init|log|maintenance|pack|pull|rebase|rerere|safe|stash|status|tag)\..*|` +
		`core\.(autocrlf|eol|safecrlf|whitespace|filemode|symlinks|ignorecase|precomposeunicode|quotepath|longpaths|abbrev|commentchar|compression|` +
		`untrackedcache|preloadindex|trustctime|checkstat)|push\.(default|autosetupremote|followtags)|fetch\.(prune|prunetags|parallel)|` +
		`merge\.(ff|conflictstyle|renames|renamelimit|log|stat|autostash)|diff\.(algorithm|renames|renamelimit|colormoved|noprefix|mnemonicprefix|context)|` +
		`http\.(postbuffer|version|lowspeedlimit|lowspeedtime)|lfs\.(repositoryformatversion|access|locksverify)|` +
		`branch\.(autosetupmerge|autosetuprebase|sort|description|[a-z]+-merge-base)|remote\.(gh-resolved|prune|tagopt))$`)
)

// layoutKeys say how a repository is laid out, which is for its maker to say.
var layoutKeys = map[string]*lazyregexp.Regexp{
	"core.repositoryformatversion": lazyregexp.New(`^[01]$`),
	"core.filemode":                boolean,
	"core.bare":                    boolean,
	"core.logallrefupdates":        boolean,
	"core.ignorecase":              lazyregexp.New(`^true$`),
	"core.symlinks":                boolean,
	"core.precomposeunicode":       boolean,
	"extensions.objectformat":      lazyregexp.New(`^sha(1|256)$`),
	"extensions.refstorage":        lazyregexp.New(`^(files|reftable)$`),
	"submodule.active":             lazyregexp.New(`^\.$`),
}

// IsPreference reports whether a change is one that stays in the guest in any repository of the host's.
func IsPreference(c gitconfig.Change) bool {
	return preferences.MatchString(c.Key.Kind()) && !slices.ContainsFunc(c.To, func(value string) bool { return gitconfig.Command(c.Key, value) != "" })
}

// ConfigEdit is what a guest has done to a configuration file.
type ConfigEdit struct {
	Name string
	// Host is the host's present version, and Changes lead from the one that the guest started with.
	Host    *gitconfig.File
	Changes []gitconfig.Change
	// Own says that the guest made the repository.
	Own bool
	// GuestOnly are keys that have had that verdict, with the values that they have now.
	GuestOnly map[gitconfig.Key]bool
	// HasBranch reports whether the host's repository may have a branch.
	HasBranch func(name string) bool
}

// configJudge judges one edit.
type configJudge struct {
	*Rules
	ConfigEdit
	onHost map[gitconfig.Key][]string
}

// JudgeConfig returns a verdict for each of an edit's changes.
func (r *Rules) JudgeConfig(edit ConfigEdit) map[gitconfig.Key]Verdict {
	j := configJudge{r, edit, edit.Host.All()}
	verdicts := map[gitconfig.Key]Verdict{}
	for _, c := range edit.Changes {
		verdict := Hold
		if len(edit.Changes) <= MaxConfigChanges {
			verdict = j.judge(c)
		}
		if verdict == Hold && edit.GuestOnly[c.Key] {
			verdict = GuestOnly
		}
		verdicts[c.Key] = verdict
	}
	j.keepTogether(verdicts)
	return verdicts
}

func (j configJudge) judge(c gitconfig.Change) Verdict {
	now := j.onHost[c.Key]
	verdict := Hold
	switch layout := layoutKeys[c.Key.String()]; {
	case c.Key == gitconfig.Key{}:
	case slices.Equal(now, c.To):
		verdict = WriteThrough
	case !slices.Equal(now, c.From) || !subsection.MatchString(c.Key.Subsection):
	case c.Key == worktreeKey:
		verdict = allowIf(len(c.To) == 1 && j.approveWorktree(j.Name, c.To[0]) || len(c.To) == 0 && j.Own)
	case layout != nil:
		verdict = allowIf(j.Own && allMatch(layout, c.To))
	case c.Key.Subsection != "" && path.Base(j.Name) == "config": // Whoever adds a worktree, its remotes are the repository's.
		verdict = j.judgeNamed(c)
	}
	if verdict == Hold && IsPreference(c) {
		return GuestOnly
	}
	return verdict
}

func allowIf(allowed bool) Verdict {
	if allowed {
		return WriteThrough
	}
	return Hold
}

func allMatch(pattern *lazyregexp.Regexp, values []string) bool {
	return !slices.ContainsFunc(values, func(value string) bool { return !pattern.MatchString(value) })
}

// approveWorktree admits a worktree in which a checkout on the host would write to ordinary paths.
func (r *Rules) approveWorktree(config, value string) bool {
	target, ok := r.place(r.abs(path.Dir(config)), value)
	if !ok || path.IsAbs(value) && value != target {
		return false
	}
	name, _ := r.local(target)
	own := foldedNames(name)
	if _, begun := r.matches(own, unix.S_IFDIR); begun {
		return false
	}
	return r.Class(name, unix.S_IFDIR) == Ordinary && !r.inGitDir(path.Join(name, "file")) && r.claim(target, target)
}
