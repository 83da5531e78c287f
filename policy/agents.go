package policy

import "strings"

// DefaultImage is the image of "agentbox run" when nothing names another: Debian 13 with Node.js, git, a compiler and sudo.
const DefaultImage = "mcr.microsoft.com/devcontainers/javascript-node:24-trixie"

// builtinAgents returns the agents that need no configuration. `make test-agents` runs each of them for real.
//
// The VM is the sandbox, so each has its own sandbox and its questions off. So are its updates, since its files are read-only.
func builtinAgents() map[string]Agent {
	agents := map[string]Agent{
		"claude": {
			Package: "@anthropic-ai/claude-code",
			Check:   []string{"--version"},
			// Settings given here outrank those of the project, which may turn the inner sandbox on.
			Command: []string{"claude", "--dangerously-skip-permissions", `--settings={"skipDangerousModePermissionPrompt":true,"sandbox":{"enabled":false}}`},
			Env: map[string]string{
				"IS_SANDBOX": "1", // Without it, root may not skip permissions.
				"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC":             "1",
				"CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
			},
			Files: map[string]string{".claude.json": `{
				"hasCompletedOnboarding": true,
				"projects": {"${PWD}": {"hasTrustDialogAccepted": true}},
				"customApiKeyResponses": {"approved": ["${ANTHROPIC_API_KEY: -20}"]}}`},
			Copy:      strings.Fields(".claude/CLAUDE.md .claude/rules .claude/skills .claude/commands .claude/agents .agents/skills"),
			Allow:     strings.Fields(builtinProfiles["claude"].allow),
			Telemetry: strings.Fields("http-intake.logs.us5.datadoghq.com browser-intake-us5-datadoghq.com *.ingest.us.sentry.io"),
			Secrets:   []string{subscriptionSecret, "anthropic"},
		},
		"codex": {
			Package: "@openai/codex",
			Check:   []string{"--version"},
			Command: []string{"codex", "--dangerously-bypass-approvals-and-sandbox"},
			Files: map[string]string{
				".codex/auth.json": `{"OPENAI_API_KEY": "${OPENAI_API_KEY}"}`,
				// The daemon would copy the whole program to the home directory, and the list of plugins comes from GitHub.
				// Discovery would send the key to chatgpt.com, which is none of the secret's hosts.
				".codex/config.toml": `
					check_for_update_on_startup = false
					analytics.enabled = false
					features.api_key_model_discovery = false
					features.daemon_auto_start = false
					features.plugins = false
					projects."${PWD}".trust_level = "trusted"`,
			},
			Copy:  strings.Fields(".codex/AGENTS.md .codex/AGENTS.override.md .codex/prompts .codex/skills .agents/skills"),
			Allow: strings.Fields(builtinProfiles["codex"].allow),
			// No setting stops this request, and denying the host would outweigh @github.
			Optional:  []string{"GET raw.githubusercontent.com/openai/codex/main/announcement_tip.toml"},
			Telemetry: []string{"ab.chatgpt.com"},
			Secrets:   []string{"openai"},
		},
		"gemini": {
			Package: "@google/gemini-cli",
			Command: []string{"gemini", "--yolo"},
			Env: map[string]string{
				"GEMINI_CLI_TRUST_WORKSPACE": "true",
				"GEMINI_SANDBOX":             "false",
				"GEMINI_CLI_NO_RELAUNCH":     "true", // Otherwise it loads itself twice.
			},
			Files: map[string]string{".gemini/settings.json": `{
				"security": {"auth": {"selectedType": "${GEMINI_API_KEY:+gemini-api-key}"}},
				"general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
				"privacy": {"usageStatisticsEnabled": false}}`},
			Copy:      strings.Fields(".gemini/GEMINI.md .gemini/skills .gemini/commands .agents/skills"),
			Allow:     strings.Fields(builtinProfiles["gemini"].allow),
			Telemetry: []string{"play.googleapis.com"},
			Secrets:   []string{"gemini"},
		},
		"shell": {Command: []string{"sh", "-c", `exec "$(command -v bash || echo sh)" "$@"`, "shell"}},
	}
	for name, a := range agents {
		a.Name, a.Source = name, BuiltIn
		agents[name] = a
	}
	return agents
}
