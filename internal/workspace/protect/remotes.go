package protect

import (
	"bytes"
	"path"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/internal/workspace/gitconfig"
)

// This file keeps the host's fetch, pull and push going where the host has chosen. Each rule holds whatever the guest
// did before, so that removing a key and setting it again gains nothing.

var (
	refspec    = lazyregexp.New(`^[+^]?refs/[^\x00-\x20\x7f\\"]+$`)
	networkURL = lazyregexp.New(`^(https://|ssh://([a-z][a-z0-9_-]*@)?)[A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[A-Za-z0-9._~%+@/-]*)?$|` +
		`^[a-z][a-z0-9_-]*@[A-Za-z0-9][A-Za-z0-9.-]*:[A-Za-z0-9_~/][A-Za-z0-9._~+@/-]*$`)
	updateMode = lazyregexp.New(`^(checkout|rebase|merge|none)$`)

	// cloneKeys are what `git clone` writes for a remote, besides its URL.
	cloneKeys = map[string]*lazyregexp.Regexp{
		"fetch": refspec, "tagopt": lazyregexp.New(`^--no-tags$`), "mirror": boolean, "promisor": boolean,
		"partialclonefilter": lazyregexp.New(`^(blob:none|blob:limit=[0-9]+[kmg]?|tree:[0-9]+)$`),
	}
)

func urlKey(section, name string) gitconfig.Key {
	return gitconfig.Key{Section: section, Subsection: name, Name: "url"}
}

// judgeNamed takes a change to a key that has a subsection.
func (j configJudge) judgeNamed(c gitconfig.Change) Verdict {
	switch kind := c.Key.Section + "." + c.Key.Name; {
	case kind == "branch.rebase":
		return allowIf(allMatch(boolean, c.To))
	case kind == "branch.remote" || kind == "branch.pushremote" || kind == "branch.merge":
		return j.judgeUpstream(c)
	case c.Key.Section == "submodule":
		return j.judgeSubmodule(c)
	case c.Key.Section != "remote":
		return Hold
	case j.Own && kind == "remote.url":
		return j.judgeOwnURL(c.To)
	case j.Own:
		return allowIf(cloneKeys[c.Key.Name] != nil && allMatch(cloneKeys[c.Key.Name], c.To))
	}
	return allowIf(c.Key.Name == "fetch" && j.hasRemote(c.Key.Subsection) && len(c.To) > 0 && !slices.ContainsFunc(c.To, func(spec string) bool {
		return !isTrackingRefspec(c.Key.Subsection, spec) && !slices.Contains(c.From, spec)
	}))
}

// isTrackingRefspec reports whether a refspec stores a remote's branches under their own names, and so touches no other ref.
func isTrackingRefspec(remote, spec string) bool {
	source, target, _ := strings.Cut(strings.TrimPrefix(spec, "+"), ":")
	branch, ok := strings.CutPrefix(source, "refs/heads/")
	return ok && refspec.MatchString(spec) && target == "refs/remotes/"+remote+"/"+branch
}

// hasRemote reports whether the host has chosen a remote. One that it only uses may be defined in another file.
func (j configJudge) hasRemote(name string) bool {
	for k, values := range j.onHost {
		if k == urlKey("remote", name) || k.Kind() == "branch.remote" && slices.Contains(values, name) {
			return true
		}
	}
	return false
}

// isDefaultRemote reports whether a remote is the one that the host would use without being told.
func (j configJudge) isDefaultRemote(name string) bool {
	for k := range j.onHost {
		if name != "origin" && k.Kind() == "remote.url" && k.Subsection != name {
			return false
		}
	}
	return name != "." && j.hasRemote(name) && (name == "origin" || len(j.onHost[urlKey("remote", name)]) > 0)
}

func (j configJudge) judgeUpstream(c gitconfig.Change) Verdict {
	branch := c.Key.Subsection
	switch {
	case len(c.To) == 0 && (j.Own || !j.HasBranch(branch)):
		return WriteThrough
	case len(c.To) == 0:
		return GuestOnly
	case len(c.To) > 1:
		return Hold
	}
	value := c.To[0]
	if c.Key.Name == "merge" {
		// Any other could be one that the guest has pushed, for the host's next pull to install.
		usual := slices.Contains([]string{"refs/heads/" + branch, "refs/heads/main", "refs/heads/master"}, value)
		if refspec.MatchString(value) && (j.Own || usual) {
			return WriteThrough
		}
		return guestOnlyIf(len(c.From) == 0)
	}
	if j.Own && (value == "." || j.hasRemote(value)) || c.Key.Name == "remote" && len(c.From) == 0 && j.isDefaultRemote(value) {
		return WriteThrough
	}
	// git takes any other name for a path or a URL.
	return guestOnlyIf(j.Own || len(c.From) == 0 && (value == "." || j.hasRemote(value)))
}

func guestOnlyIf(harmless bool) Verdict {
	if harmless {
		return GuestOnly
	}
	return Hold
}

// judgeOwnURL takes a remote of a repository that the guest made. The host's git goes there if it is told to enter that
// repository, or takes it for a submodule.
func (j configJudge) judgeOwnURL(urls []string) Verdict {
	gitDir := path.Dir(j.Name)
	if len(urls) != 1 {
		return allowIf(len(urls) == 0)
	}
	for super := path.Dir(gitDir); super != "."; super = path.Dir(super) {
		if path.Base(super) == "modules" && j.inGitDir(super) {
			return allowIf(slices.Contains(j.submoduleURLs(path.Dir(super), gitDir[len(super)+1:]), urls[0]))
		}
	}
	if gitconfig.Command(urlKey("remote", ""), urls[0]) != "" {
		return Hold
	}
	if !networkURL.MatchString(urls[0]) || j.mayBeEntered(gitDir) { // A path means something else on the host.
		return GuestOnly
	}
	return WriteThrough
}

// mayBeEntered reports whether the fetch of a repository around a git directory may recurse into it.
func (r *Rules) mayBeEntered(gitDir string) bool {
	exists := func(name string) bool {
		_, err := r.files.Stat(name)
		return err == nil
	}
	nested := r.Known.Top != ""
	for dir := gitDir; dir != "."; {
		dir = path.Dir(dir)
		if path.Join(dir, ".git") == gitDir {
			continue
		}
		if exists(path.Join(dir, ".gitmodules")) {
			return true
		}
		nested = nested || exists(path.Join(dir, ".git"))
	}
	return nested && r.Known.Recurses
}

func (j configJudge) judgeSubmodule(c gitconfig.Change) Verdict {
	chosen := j.submoduleURLs(path.Dir(j.Name), c.Key.Subsection)
	switch {
	case len(c.To) == 0 && (j.Own || len(j.gitmodules(path.Dir(j.Name))[urlKey("submodule", c.Key.Subsection)]) == 0):
		return WriteThrough
	case len(c.To) == 0, c.Key.Name == "update" && allMatch(updateMode, c.To):
		return GuestOnly
	case c.Key.Name == "url":
		return allowIf(len(c.From) == 0 && len(c.To) == 1 && slices.Contains(chosen, c.To[0]))
	}
	return allowIf(c.Key.Name == "active" && len(chosen) > 0 && len(c.From) == 0 && allMatch(boolean, c.To))
}

func (r *Rules) keysOf(name string) map[gitconfig.Key][]string {
	text, _ := r.files.ReadFile(name, gitconfig.MaxSize) // What cannot be read has chosen nothing.
	return gitconfig.Parse(text).All()
}

func (r *Rules) gitmodules(gitDir string) map[gitconfig.Key][]string {
	worktree := r.worktreeOf(gitDir)
	if worktree == "" {
		return nil
	}
	return r.keysOf(path.Join(worktree, ".gitmodules"))
}

// submoduleURLs returns those that the host has chosen for a git directory's submodule.
func (r *Rules) submoduleURLs(gitDir, name string) []string {
	config := r.keysOf(path.Join(r.commonDir(gitDir), "config"))
	if urls := config[urlKey("submodule", name)]; len(urls) > 0 {
		return urls
	}
	var urls []string
	for _, url := range r.gitmodules(gitDir)[urlKey("submodule", name)] {
		if !strings.HasPrefix(url, "./") && !strings.HasPrefix(url, "../") {
			urls = append(urls, url)
			continue
		}
		for k, bases := range config {
			if k.Kind() == "remote.url" {
				urls = append(urls, resolveURL(bases[0], url))
			}
		}
	}
	return urls
}

// resolveURL reads a submodule's relative URL as git does, from that of the repository around it.
func resolveURL(base, relative string) string {
	base, relative = strings.TrimSuffix(base, "/")+"/", path.Clean(relative)
	for ; strings.HasPrefix(relative, "../") && base != ""; relative = relative[len("../"):] {
		base = base[:strings.LastIndexAny(base[:len(base)-1], "/:")+1]
	}
	return base + relative
}

// keepTogether gives the keys of a remote, a branch or a submodule the strictest of their verdicts, and a branch
// that of the remotes which it names.
func (j configJudge) keepTogether(verdicts map[gitconfig.Key]Verdict) {
	strictest := map[gitconfig.Key]Verdict{}
	var members []gitconfig.Key
	for _, c := range j.Changes {
		if c.Key.Subsection == "" || !slices.Contains([]string{"remote", "branch", "submodule"}, c.Key.Section) || c.Key.Name == "update" ||
			IsPreference(c) && verdicts[c.Key] == GuestOnly {
			continue
		}
		group := urlKey(c.Key.Section, c.Key.Subsection)
		members, strictest[group] = append(members, c.Key), max(strictest[group], verdicts[c.Key])
		if kind := c.Key.Kind(); kind == "branch.remote" || kind == "branch.pushremote" {
			for _, remote := range slices.Concat(c.From, c.To) {
				strictest[group] = max(strictest[group], verdicts[urlKey("remote", remote)])
			}
		}
	}
	for _, k := range members {
		verdicts[k] = strictest[urlKey(k.Section, k.Subsection)]
	}
}

// MovesSubmodules reports whether a guest's .gitmodules differs from the host's only as `git mv` and `git rm` leave it.
func MovesSubmodules(host, guest []byte) bool {
	file, now := gitconfig.Parse(host), gitconfig.Parse(guest)
	changes, remaining := gitconfig.Diff(file, now), now.All()
	for _, c := range changes {
		gone := len(c.To) == 0 && len(remaining[urlKey("submodule", c.Key.Subsection)]) == 0
		if c.Key.Section != "submodule" || !gone && (c.Key.Name != "path" || len(c.From) == 0) {
			return false
		}
	}
	// Comparing the bytes leaves nothing that git could read in another way.
	return len(changes) > 0 && len(changes) <= MaxConfigChanges && file.Merge(changes) == nil && bytes.Equal(file.Bytes(), guest)
}
