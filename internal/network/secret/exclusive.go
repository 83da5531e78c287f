package secret

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/agentbox/agentbox/internal/util/lazyregexp"
	"github.com/agentbox/agentbox/policy"
)

// The places in which the built-in services, and many others, take a credential. Names are compared by their
// letters and digits alone, since servers differ on case, on "-" and "_", and on what "$key" or "key[]" means.
var (
	credentialHeaders = foldAll(`
		Authorization Proxy-Authorization X-Authorization Api-Key X-Api-Key X-Api-Token X-Auth-Key X-Auth-Token X-Access-Token
		X-Goog-Api-Key X-Goog-Iam-Authorization-Token
		Private-Token Job-Token Deploy-Token X-Gitlab-Token X-Gitlab-Static-Object-Token X-Nuget-ApiKey
		Gitlab-Agent-Api-Request Gitlab-Agentk-Api-Request`)
	credentialParameters = foldAll(`
		key api_key x-api-key x-goog-api-key authorization access_token oauth_token bearer_token auth_token refresh_token client_secret
		token private_token job_token feed_token rss_token password $httpHeaders`)
)

// plainUsers are the user names that services ask for beside a token. Any other might itself be one.
var plainUsers = []string{"", "x-access-token", "x-token-auth", "x-oauth-basic", "oauth2", "git", "gitlab-ci-token", "token", "__token__", "api", "apikey"}

var (
	// aroundToken matches what stands before and after a token, as in `Bearer TOKEN` or `Token token="TOKEN"`.
	aroundToken = lazyregexp.New(`^(?:[A-Za-z-]{1,16} +)?(?:[a-z_]{1,8}=)?"?([\w.-]+)"?$`)
	// keyProtocol matches a WebSocket subprotocol that carries a key, as OpenAI's and Kubernetes' do.
	keyProtocol = lazyregexp.New(`(?i)key|token|bearer|auth|secret`)
)

func fold(name string) string {
	return strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return -1
	}, strings.ToLower(name))
}

func foldAll(names string) (folded map[string]string) {
	folded = map[string]string{}
	for name := range strings.FieldsSeq(names) {
		folded[fold(name)] = name
	}
	return folded
}

// Exclude makes sure that r carries no credential but the placeholders of the given secrets. It drops cookies and
// trailers, and fails if there is any other. The error names the place, and never the value.
func (v *Vault) Exclude(r *http.Request, secrets []*policy.Secret) error {
	r.Trailer = nil
	for name, values := range r.Header {
		folded := fold(name)
		known := credentialHeaders[folded]
		for _, s := range secrets {
			if i := slices.IndexFunc(s.Headers, func(own string) bool { return fold(own) == folded }); i >= 0 {
				known = s.Headers[i]
			}
		}
		switch {
		case folded == "cookie" || folded == "cookie2":
			delete(r.Header, name)
		case folded == "secwebsocketprotocol" && slices.ContainsFunc(values, keyProtocol.MatchString):
			return foreign("the header Sec-WebSocket-Protocol")
		case known != "" && slices.ContainsFunc(values, func(value string) bool { return !v.isOurs(value, secrets) }):
			return foreign("the header " + known)
		}
	}
	isGoogle := strings.Contains(strings.ToLower(r.Host), ".googleapis.com") // Others' uploads need a key at each step.
	for pair := range strings.FieldsFuncSeq(r.URL.RawQuery, func(c rune) bool { return c == '&' || c == ';' }) {
		name, value, _ := strings.Cut(pair, "=")
		name, err := url.QueryUnescape(name)
		if err != nil || strings.Contains(name, "%") {
			return errors.New("a name in its query is not validly encoded, so it may be a credential's")
		}
		name, _, _ = strings.Cut(strings.TrimLeft(name, "[]"), "[")
		if isGoogle && fold(name) == "uploadid" && !v.uploads.has(value) {
			return errors.New("the query's upload_id names an upload that the sandbox did not start, which secrets.exclusive forbids")
		}
		if known := credentialParameters[fold(name)]; known != "" && value != "" && !v.isPlaceholder(value, secrets) {
			return foreign("the query's " + known)
		}
	}
	return nil
}

func foreign(where string) error {
	return fmt.Errorf("%s has a credential that is not the sandbox's own, which secrets.exclusive forbids; send the placeholder in the secret's variable", where)
}

// isOurs reports whether the value of a header has nothing that could be a credential, but for a placeholder.
func (v *Vault) isOurs(value string, secrets []*policy.Secret) bool {
	plain, _ := decodeBasic(value)
	if plain == value {
		token := aroundToken.FindStringSubmatch(value)
		return value == "" || strings.EqualFold(value, "Bearer") || token != nil && v.isPlaceholder(token[1], secrets)
	}
	user, password, _ := strings.Cut(plain, ":")
	isHarmless := func(part string) bool {
		return v.isPlaceholder(part, secrets) || slices.Contains(plainUsers, part) ||
			slices.ContainsFunc(secrets, func(s *policy.Secret) bool { return s.GitUser == part })
	}
	return isHarmless(user) && isHarmless(password) && (plain == ":" || v.isPlaceholder(user, secrets) || v.isPlaceholder(password, secrets))
}

func (v *Vault) isPlaceholder(text string, secrets []*policy.Secret) bool {
	return slices.ContainsFunc(secrets, func(s *policy.Secret) bool {
		e := v.entries[s.Name]
		return e != nil && e.placeholder == text
	})
}
