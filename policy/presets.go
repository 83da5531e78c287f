package policy

import "strings"

// builtinPresets returns the presets that need no configuration.
//
// Each is as narrow as lets its tool work. Telemetry is left out. So is any host
// on which strangers have accounts that the tool does not need, and no wildcard
// covers names that strangers can rent.
func builtinPresets() map[string]Preset {
	presets := map[string]Preset{}
	for _, p := range []struct{ name, description, hosts string }{
		{"anthropic", "Anthropic's API", "api.anthropic.com"},
		{"claude-code", "Claude Code's sign-in, updates and connectors", "claude.ai platform.claude.com downloads.claude.ai mcp-proxy.anthropic.com"},
		{"openai", "OpenAI's API", "api.openai.com"},
		{"codex", "Codex with a ChatGPT account", "chatgpt.com auth.openai.com"},
		{"gemini", "Google's Gemini API", "generativelanguage.googleapis.com"},
		{"gemini-cli", "Gemini CLI with a Google account", "cloudcode-pa.googleapis.com oauth2.googleapis.com"},

		{"github", "GitHub over HTTPS: git, the API, archives, releases and LFS", `
			github.com api.github.com codeload.github.com raw.githubusercontent.com objects.githubusercontent.com
			release-assets.githubusercontent.com lfs.github.com github-cloud.githubusercontent.com github-cloud.s3.amazonaws.com`},
		{"gitlab", "GitLab.com over HTTPS: git and the API", "gitlab.com"},
		{"bitbucket", "Bitbucket Cloud over HTTPS: git and the API", "bitbucket.org api.bitbucket.org"},

		{"dockerhub", "Docker Hub's registry", `
			registry-1.docker.io auth.docker.io production.cloudflare.docker.com production.cloudfront.docker.com
			docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com`},
		{"ghcr", "GitHub's container registry", "ghcr.io pkg-containers.githubusercontent.com"},

		{"vscode", "VS Code's server, the marketplace's index and Microsoft's remote extensions", `
			update.code.visualstudio.com vscode.download.prss.microsoft.com marketplace.visualstudio.com
			ms-vscode-remote.gallery.vsassets.io ms-vscode-remote.gallerycdn.vsassets.io`},

		{"pypi", "Python packages", "pypi.org files.pythonhosted.org"},
		{"crates", "Rust crates", "index.crates.io static.crates.io"},
		{"rubygems", "Ruby gems", "rubygems.org index.rubygems.org"},
		{"maven", "Maven Central", "repo.maven.apache.org repo1.maven.org"},

		// The build asks these tools for their defaults, which reach ParseConfig as a drop-in.
		{"npm", "npm packages", ""},
		{"go", "Go modules", ""},
		{"apt", "Debian or Ubuntu packages", ""},
		{"conda", "conda packages", ""},
	} {
		presets[p.name] = Preset{Name: p.name, Description: p.description, Rules: strings.Fields(p.hosts), Source: BuiltIn}
	}
	for _, p := range []struct{ name, description, rules string }{
		{"github-pr", "GitHub: read, open and update pull requests, comment, and push where git.push says", githubPullRequests},
		{"gitlab-mr", "GitLab.com: read, open and update merge requests, comment, and push where git.push says", gitlabMergeRequests},
	} {
		rules := strings.FieldsFunc(p.rules, func(r rune) bool { return r == '\n' || r == '\t' })
		presets[p.name] = Preset{Name: p.name, Description: p.description, Rules: rules, Source: BuiltIn}
	}
	return presets
}
