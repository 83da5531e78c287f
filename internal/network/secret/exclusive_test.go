package secret

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/agentbox/agentbox/policy"
)

// FuzzExclude checks that Go's own server finds no stranger's key in a request that passes.
func FuzzExclude(f *testing.F) {
	const ours, theirs = "placeholder", "sk-0123456789abcdef"
	f.Add("Bearer "+ours, "a=b&key="+ours)
	f.Add("Bearer "+theirs+", "+ours, "")
	f.Add("basic c2stMDEyMzQ1Njc4OWFiY2RlZjpwbGFjZWhvbGRlcg==", "")
	f.Add("", "k%65y="+theirs)
	v, secrets := NewRemoteVault(map[string]string{"key": ours}, nil), []*policy.Secret{{Name: "key"}}
	f.Fuzz(func(t *testing.T, authorization, query string) {
		r := &http.Request{Header: http.Header{"Authorization": {authorization}}, URL: &url.URL{RawQuery: query}}
		if v.Exclude(r, secrets) != nil {
			return
		}
		user, password, _ := r.BasicAuth()
		for _, found := range append(r.URL.Query()["key"], authorization, user, password) {
			if strings.Contains(found, theirs) {
				t.Errorf("%q and %q passed", authorization, query)
			}
		}
	})
}
