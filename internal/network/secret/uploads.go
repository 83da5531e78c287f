package secret

import (
	"crypto/sha256"
	"net/http"
	"net/url"
	"slices"
	"sync"
)

const maxUploadSessions = 1024

// uploadSessions are the latest of Google's resumable uploads that the sandbox has started. The id of one is a
// credential: the data that follows needs no key, and goes to the account of whoever started it.
type uploadSessions struct {
	mu  sync.Mutex
	ids [][sha256.Size]byte
}

func (u *uploadSessions) has(escaped string) bool {
	id, err := url.QueryUnescape(escaped)
	u.mu.Lock()
	defer u.mu.Unlock()
	return err == nil && slices.Contains(u.ids, sha256.Sum256([]byte(id)))
}

// NoteUploads returns a transport for a request that [Vault.Exclude] has passed. If the server starts an upload in
// answer to it, Exclude passes that upload's id from then on.
func (v *Vault) NoteUploads(next http.RoundTripper) http.RoundTripper {
	return uploadNoter{next, &v.uploads}
}

type uploadNoter struct {
	next    http.RoundTripper
	uploads *uploadSessions
}

func (n uploadNoter) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := n.next.RoundTrip(r)
	if err != nil || response.StatusCode != http.StatusOK { // A redirect may lead wherever the request says.
		return response, err
	}
	for _, name := range []string{"X-Goog-Upload-Url", "Location"} {
		if to, err := url.Parse(response.Header.Get(name)); err == nil && to.Query().Has("upload_id") {
			n.uploads.add(to.Query().Get("upload_id"))
		}
	}
	return response, nil
}

func (u *uploadSessions) add(id string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.ids = append(u.ids[max(0, len(u.ids)+1-maxUploadSessions):], sha256.Sum256([]byte(id)))
}
