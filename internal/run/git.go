package run

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// git returns the output, without its last newline, of a git command that only reads the repository. It runs as the project's
// owner. Callers take a failure for an empty answer, since a project need have no repository, and a host no git.
func (p Project) git(ctx context.Context, input string, args ...string) string {
	cmd := p.owner.Command(ctx, "git", args...)
	gitDir := filepath.Join(p.Root, ".git")
	// Root can run a project whose owner may not enter the directories above it.
	if dir, err := os.OpenFile(gitDir, unix.O_PATH|unix.O_DIRECTORY, 0); err == nil {
		defer dir.Close()
		cmd.ExtraFiles, gitDir = []*os.File{dir}, "/proc/self/fd/3"
	}
	cmd.Dir, cmd.Stdin = "/", strings.NewReader(input)
	cmd.Env = append(cmd.Env, "GIT_DIR="+gitDir, "GIT_NO_LAZY_FETCH=1")
	out, _ := cmd.Output()
	return strings.TrimSuffix(string(out), "\n")
}

// remote returns where the project pushes: to origin, or else to its only remote. It is empty if there is no such place.
func (p Project) remote(ctx context.Context) string {
	name := "origin"
	if all := strings.Fields(p.git(ctx, "", "remote")); len(all) == 1 {
		name = all[0]
	}
	return p.git(ctx, "", "remote", "get-url", "--push", "--", name)
}

// Tips returns the commits at the ends of the project's branches, its remotes' and HEAD.
func (p Project) Tips(ctx context.Context) []string {
	return slices.Compact(slices.Sorted(strings.FieldsSeq(p.git(ctx, "", "rev-parse", "--branches", "--remotes") + " " + p.Head)))
}

// Commit has an abbreviated id, and a subject that a guest may have written.
type Commit struct{ ID, Subject string }

// CommitsSince returns the commits that the project's branches and HEAD have gained since it had the tips, newest first.
func (p Project) CommitsSince(ctx context.Context, tips []string) (commits []Commit) {
	var input strings.Builder
	for _, tip := range tips {
		input.WriteString("^" + tip + "\n")
	}
	out := p.git(ctx, input.String(), "log", "--no-show-signature", "--no-color", "--format=%h %<(200,trunc)%s",
		"--ignore-missing", "--stdin", "--branches", "HEAD", "--")
	for line := range strings.Lines(out) {
		id, subject, _ := strings.Cut(strings.TrimSpace(line), " ")
		commits = append(commits, Commit{id, subject})
	}
	return commits
}
