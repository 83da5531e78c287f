package policy

import (
	"slices"
	"strings"
	"sync"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
)

// forge is a public code host.
type forge struct {
	host, api string
	ssh       string // its name for SSH on port 443
	preset    string // for its API, if there is one that writes no ref
}

var forges = []forge{
	{"github.com", "api.github.com", "ssh.github.com", "@github-pr"},
	{"gitlab.com", "gitlab.com", "altssh.gitlab.com", "@gitlab-mr"},
	{"bitbucket.org", "api.bitbucket.org", "altssh.bitbucket.org", ""},
}

// forgeOf returns the forge in whose domain name is, or nil.
func forgeOf(name Name) *forge {
	for i, f := range forges {
		if name.s == f.host || strings.HasSuffix(name.s, "."+f.host) {
			return &forges[i]
		}
	}
	return nil
}

// The presets for pull requests. Reviews are left out, since an approval can set off a merge.
var (
	githubPullRequests = `
		GET|HEAD github.com
		POST github.com/*/*/git-upload-pack
		POST github.com/*/*/git-receive-pack#push
		POST github.com/*/*/info/lfs/objects/batch
		GET|HEAD codeload.github.com
		GET|HEAD raw.githubusercontent.com
		GET|HEAD objects.githubusercontent.com
		GET|HEAD release-assets.githubusercontent.com
		GET|HEAD github-cloud.githubusercontent.com
		GET|HEAD api.github.com
		POST api.github.com/repos/*/*/pulls
		PATCH api.github.com/repos/*/*/pulls/*
		POST api.github.com/repos/*/*/pulls/*/comments
		POST api.github.com/repos/*/*/pulls/*/comments/*/replies
		PATCH api.github.com/repos/*/*/pulls/comments/*
		POST|DELETE api.github.com/repos/*/*/pulls/*/requested_reviewers
		POST api.github.com/repos/*/*/issues/*/comments
		PATCH api.github.com/repos/*/*/issues/comments/*
		POST api.github.com/graphql#query` + prefixEach("\nPOST api.github.com/graphql#mutation=", `
			createPullRequest updatePullRequest closePullRequest reopenPullRequest markPullRequestReadyForReview convertPullRequestToDraft
			requestReviews requestReviewsByLogin addLabelsToLabelable removeLabelsFromLabelable replaceActorsForAssignable
			addComment updateIssueComment addPullRequestReviewThreadReply resolveReviewThread`)

	gitlabMergeRequests = `
		GET|HEAD gitlab.com
		POST gitlab.com/**/*.git/git-upload-pack
		POST gitlab.com/**/*.git/git-receive-pack#push
		POST gitlab.com/**/*.git/info/lfs/objects/batch
		POST gitlab.com/api/graphql#query
		POST gitlab.com/api/v4/projects/*/merge_requests#text
		PUT gitlab.com/api/v4/projects/*/merge_requests/*#text
		POST gitlab.com/api/v4/projects/*/merge_requests/*/notes#text
		PUT gitlab.com/api/v4/projects/*/merge_requests/*/notes/*#text
		POST gitlab.com/api/v4/projects/*/merge_requests/*/discussions#text
		POST gitlab.com/api/v4/projects/*/merge_requests/*/discussions/*/notes#text`
)

func prefixEach(prefix, words string) string {
	return prefix + strings.Join(strings.Fields(words), prefix)
}

// The parts of forges' APIs that write refs or files, or that make a key or a mirror which could. Those with
// "#text" do so only through a quick action.
const (
	githubWrites = `
		repos/*/*/git/** repos/*/*/contents/** repos/*/*/merges repos/*/*/merge-upstream repos/*/*/pulls/*/merge repos/*/*/pulls/*/update-branch
		repos/*/*/pulls/*/update repos/*/*/branches/** repos/*/*/tags/** repos/*/*/releases/** repos/*/*/keys/** repos/*/*/import/**
		repos/*/*/diffpatch repositories/*/** user/keys`
	gitlabWrites = `
		projects/*/repository/** projects/*/merge_requests/*/merge projects/*/merge_requests/*/rebase projects/*/merge_trains/** projects/*/releases/**
		projects/*/merge_requests#text projects/*/merge_requests/*#text projects/*/merge_requests/*/notes/**#text projects/*/merge_requests/*/discussions/**#text
		projects/*/deploy_keys/** projects/*/remote_mirrors/** projects/*/access_tokens/** suggestions/** user/keys`
	bitbucketWrites = `repositories/*/*/src/** repositories/*/*/refs/** repositories/*/*/pullrequests/*/merge repositories/*/*/deploy-keys/** users/*/ssh-keys/**`
	writeMutations  = `
		createRef updateRef updateRefs deleteRef createCommitOnBranch createLinkedBranch mergeBranch mergePullRequest enablePullRequestAutoMerge
		enqueuePullRequest updatePullRequestBranch revertPullRequest
		commitCreate createBranch branchDelete tagCreate tagDelete mergeRequestAccept releaseCreate createNote updateNote mergeRequestCreate mergeRequestUpdate`
)

// writesByAPI has those parts as deny rules, by the host of a forge's API. Any other host, under "", may run any of them.
var writesByAPI = sync.OnceValue(func() map[string][]*rule {
	writes := func(prefix, paths string) (text string) {
		for path := range strings.FieldsSeq(paths) {
			methods := " POST|PUT"
			if strings.HasSuffix(path, "/**") {
				methods += "|PATCH|DELETE"
			}
			text += methods + " **" + prefix + path
		}
		return text
	}
	var graphQL string
	for _, path := range []string{"/graphql", "/graphql.*", "/api/graphql", "/api/graphql.*"} {
		graphQL += prefixEach(" POST **"+path+"#mutation=", writeMutations)
	}
	gitlab := writes("/api/v4/", gitlabWrites) + graphQL
	all := map[string][]*rule{}
	for host, text := range map[string]string{
		"api.github.com":    writes("/", githubWrites) + graphQL,
		"gitlab.com":        gitlab,
		"api.bitbucket.org": writes("/2.0/", bitbucketWrites),
		// GitHub Enterprise Server's API, and Gitea's, which is much like it.
		"": writes("/api/v3/", githubWrites) + writes("/api/v1/", githubWrites) + gitlab,
	} {
		rules, err := denyList.parse(source{}, text)
		if err != nil {
			panic(err) // The text is constant.
		}
		all[host] = rules
	}
	return all
})

func apiWrites(host Name) []*rule {
	if forgeOf(host) == nil {
		return writesByAPI()[""]
	}
	return writesByAPI()[host.s]
}

// gitEndpoints end the paths to which git and Git LFS post.
var gitEndpoints = []string{"/git-upload-pack", "/" + receivePack, "/info/lfs/objects/batch", "/info/lfs/locks/verify"}

func isGitEndpoint(path string) bool {
	return slices.ContainsFunc(gitEndpoints, func(end string) bool { return strings.HasSuffix(path, end) })
}

// apiPath matches a path in the API of a forge, where a file may be named like one of git's endpoints.
var apiPath = lazyregexp.New(`(?i)(^|/)(api/v\d+|rest/api|_apis)/`)

// readAsGit reports whether some server, and whether every server, would take r for a request of git's.
func readAsGit(r Request) (some, every bool) {
	f, all := forgeOf(r.Name), readings(r.Path)
	every = r.Method == "POST" && (f == nil || f.host == r.Name.s) && all != nil
	for _, path := range all {
		text := "/" + strings.Join(path, "/")
		some, every = some || isGitEndpoint(text), every && isGitEndpoint(text) && !apiPath.MatchString(text)
	}
	return some, every
}

func isGraphQL(r Request) bool {
	all := readings(r.Path)
	return r.Method == "POST" && all != nil && !slices.ContainsFunc(all, func(path []string) bool { return !isGraphQLPath(path) })
}

// isGraphQLPath reports whether a forge may serve GraphQL at path. Rails takes what follows a dot for a format.
func isGraphQLPath(path []string) bool {
	name, format, _ := strings.Cut(strings.ToLower(strings.Join(path, "/")), ".")
	return (name == "graphql" || name == "api/graphql") && !strings.Contains(format, "/")
}
