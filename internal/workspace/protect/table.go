package protect

// treatment is what becomes of a write to a path of the table.
type treatment uint8

const (
	held      treatment = iota + 1 // a tool runs or obeys it without being asked
	flagged                        // a tool runs it when asked
	agentData                      // written through, though in a held directory
	checkout                       // as agentData, and links too
	guestOnly                      // neither written through nor offered: each side makes its own
)

// scope is where a path of the table counts.
type scope uint8

const (
	// outsidePackages is any depth, but not under node_modules: packages ship their authors' settings, which
	// count only for someone who works on the package.
	outsidePackages scope = iota
	anywhere
	// ownersHome is the home directory of the workspace's owner.
	ownersHome
	// anyHome is that, and also the top of a mount that is no checkout, since that may be a home for the agent alone.
	anyHome
)

// row is an entry of the table. Its paths are separated by spaces, may have "*" and "{a,b}", and cover all that is
// beneath them. Of those that start at the same name the longest counts, and then the last.
type row struct {
	treatment treatment
	scope     scope
	tool      string
	paths     string
	reason    string
}

// table has every path that is known by its name. docs/workspaces.md repeats it: see TestTheManualHasTheTable.
var table = []row{
	{held, outsidePackages, "git", ".gitmodules", "a recursive fetch goes to its URLs"},
	{held, anywhere, "Mercurial", ".hg/{hgrc*,sharedpath}", "hooks and extensions, run by any command"},
	{held, outsidePackages, "husky", ".husky .huskyrc* husky.config.*", "git hooks"},
	{held, outsidePackages, "pre-commit, prek", ".pre-commit-config.{yaml,yml} prek.toml", "git hooks"},
	{held, outsidePackages, "lefthook", "lefthook*.{yml,yaml,toml,json,jsonc} .lefthook* .config/lefthook*", "git hooks"},
	{held, outsidePackages, "lint-staged", ".lintstagedrc* lint-staged.config.*", "commands run at each commit"},
	{held, anywhere, "direnv", ".envrc* .direnv", "run on entering the directory"},
	{held, anywhere, "mise, asdf", ".tool-versions .rtx*.toml mise.toml mise.*.toml .mise* mise/{config*.toml,conf.d,tasks} mise-tasks .config/mise*",
		"hooks, tools and environment, loaded on entering the directory"},
	{held, outsidePackages, "VS Code", ".vscode *.code-workspace", "tasks and programs started on opening"},
	{held, outsidePackages, "dev containers", ".devcontainer .devcontainer.json", "`initializeCommand` runs on the host"},
	{held, outsidePackages, "JetBrains", ".idea .run", "start-up tasks and run configurations"},
	{held, outsidePackages, "Zed", ".zed", "tasks, formatters and language servers"},
	{held, outsidePackages, "Vim, Neovim", ".exrc .nvimrc .nvim.lua", "run at start if `exrc` is set"},
	{held, outsidePackages, "Emacs", ".dir-locals.el .dir-locals-2.el", "evaluated on opening a file"},
	{held, outsidePackages, "Claude Code", ".claude/* .claude.json", "hooks, MCP servers, permissions and skills"},
	{held, outsidePackages, "Codex", ".codex", "hooks, MCP servers and rules"},
	{held, outsidePackages, "Gemini CLI", ".gemini", "hooks, MCP servers and environment"},
	{held, outsidePackages, "Copilot", ".copilot .github/{hooks,copilot,mcp.json,lsp.json}", "hooks, plugins, MCP and language servers"},
	{held, outsidePackages, "Cursor", ".cursor", "hooks and MCP servers"},
	{held, outsidePackages, "opencode", ".opencode opencode.{json,jsonc} .config/opencode", "plugins and MCP servers"},
	{held, outsidePackages, "Windsurf", ".windsurf", "hooks"},
	{held, outsidePackages, "Kiro", ".kiro", "hooks and MCP servers"},
	{held, outsidePackages, "several agents", ".mcp.json .agents", "MCP servers and skills"},
	{held, outsidePackages, "agentbox", "agentbox.toml", "the next sandbox's policy, image and setup"},
	{held, anywhere, "agentbox", ".agentbox-*", "a file on its way to a protected name"},

	{held, ownersHome, "shells", ".profile .bashrc .bashrc.d .bash_{profile,login,logout,aliases} .zshenv .zprofile .zshrc .zlogin .zlogout .config/fish",
		"run by each shell"},
	{held, ownersHome, "git, Mercurial, ssh", ".gitconfig .config/git .hgrc .config/hg .ssh", "name commands, and say who may log in"},
	{held, ownersHome, "systemd, desktops", ".config/{systemd,autostart,environment.d}", "run at login"},
	{held, anyHome, "Claude Code, Gemini CLI", ".claude/projects/*/memory .gemini/tmp/*/memory", "instructions for every later session"},

	{checkout, anywhere, "Claude Code", ".claude/worktrees", "checkouts, in which this table applies again"},
	{checkout, anyHome, "Codex, Cursor", ".{codex,cursor}/worktrees", "checkouts, in which this table applies again"},
	{agentData, anyHome, "Claude Code", ".claude/{.credentials.json*,projects,sessions,todos,tasks,plans,file-history,debug,logs,statsig,telemetry,usage-data} " +
		".claude/{cache,*-cache,*-cache.json*,.last-*,*.jsonl,*.log,*.lock,*.lock.owner}", "tokens, transcripts, history and logs"},
	{agentData, anyHome, "Codex", ".codex/{auth.json*,.credentials.json*,sessions,archived_sessions,log,version.json,installation_id,.*_migration} " +
		".codex/{*.jsonl,*.sqlite*,*.lock}", "tokens, transcripts, history and logs"},
	{agentData, anyHome, "Gemini CLI", ".gemini/{oauth_creds.json*,mcp-oauth-tokens*,google_accounts.json*,installation_id,projects.json*,state.json*,tmp,history}",
		"tokens, transcripts and checkpoints"},
	{agentData, anyHome, "Copilot", ".copilot/{session-state,session-store.db*,command-history-state*,logs}", "transcripts, history and logs"},
	{agentData, anyHome, "Cursor", ".cursor/{chats,projects/*/agent-transcripts}", "transcripts"},

	{guestOnly, anyHome, "Claude Code", ".claude/{shell-snapshots,session-env,ide,backups,.claude.json.*,plugins/marketplaces,plugins/known_marketplaces.json*} .claude.json.*",
		"scripts, copies and downloads that it makes at each start"},
	{guestOnly, anyHome, "Codex", ".codex/{shell_snapshots,tmp,.tmp,skills/.system,models_cache.json}", "scripts, links and downloads that it makes at each start"},
	{guestOnly, anyHome, "Gemini CLI", ".gemini/{tmp/bin,history/*/.gitconfig}", "programs that it downloads, and git's settings for checkpoints"},

	{flagged, outsidePackages, "make and the like", "Makefile GNUmakefile Makefile.* *.mk justfile .justfile Taskfile.* Rakefile build.sh install.sh", "recipes"},
	{flagged, outsidePackages, "CMake, Autoconf, Meson, Bazel", "CMakeLists.txt *.cmake configure configure.ac meson.build BUILD.bazel *.bzl .bazelrc", "run by a build"},
	{flagged, outsidePackages, "Docker, Nix", "Dockerfile* Containerfile compose.y*ml docker-compose* flake.nix shell.nix", "commands and mounts"},
	{flagged, outsidePackages, "npm, pnpm, Yarn", "package.json package-lock.json pnpm-{lock,workspace}.yaml yarn.lock .npmrc .yarnrc* .pnpmfile.* binding.gyp",
		"scripts, and what an install fetches"},
	{flagged, outsidePackages, "JavaScript tools", "*.config.{js,cjs,mjs,ts,cts,mts} .*rc.{js,cjs,mjs,ts}", "settings that are programs"},
	{flagged, outsidePackages, "Python", "setup.{py,cfg} pyproject.toml requirements*.txt conftest.py tox.ini noxfile.py *.pth {.venv,venv}/bin",
		"run by an install, a test or an active environment"},
	{flagged, outsidePackages, "Cargo, Go", "Cargo.toml build.rs .cargo rust-toolchain* go.{mod,work}", "build scripts, toolchains and dependencies"},
	{flagged, outsidePackages, "Bundler, Composer", "Gemfile *.gemspec composer.json", "run by an install"},
	{flagged, outsidePackages, "Maven, Gradle, MSBuild", "pom.xml mvnw .mvn *.gradle *.gradle.kts gradlew *.csproj", "run by a build"},
	{flagged, outsidePackages, "CI", ".github/{workflows,actions} .gitlab-ci.yml .circleci .buildkite Jenkinsfile azure-pipelines.yml", "run with the project's secrets"},
	{flagged, outsidePackages, "git", ".gitmodules .gitattributes", "say where submodules are, and which of your filters run"},
	{flagged, outsidePackages, "coding agents", "AGENTS.md AGENTS.override.md CLAUDE.md CLAUDE.local.md GEMINI.md .cursorrules .windsurfrules " +
		".github/{copilot-instructions.md,instructions,agents,skills}", "instructions"},
	{flagged, outsidePackages, "Gemini CLI, dotenv", ".env", "loaded into a program's environment"},
}
