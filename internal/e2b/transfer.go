package e2b

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"
)

const maxUploadFiles = 10000

// sendFile makes sure that a browser runs none of a guest's content, and that no client takes a part for the whole.
func sendFile(w http.ResponseWriter, name string, content io.Reader) error {
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Disposition", cmp.Or(mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}), "attachment"))
	if _, err := io.Copy(w, content); err != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

func download(w http.ResponseWriter, r *http.Request) error {
	name := r.URL.Query().Get("path")
	f, err := session(r.Context()).Open(r.Context(), name)
	if err != nil {
		return err
	}
	defer f.Close()
	return sendFile(w, name, f)
}

// uploadBody returns a body without its encoding. The limit is on what that comes to.
func uploadBody(w http.ResponseWriter, r *http.Request) (io.Reader, error) {
	if r.ContentLength > maxUpload {
		return nil, statusError{http.StatusRequestEntityTooLarge, "an upload is at most 16 GiB"}
	}
	body := r.Body
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		var err error
		if body, err = gzip.NewReader(body); err != nil {
			return nil, invalidf("the body is not in gzip: %v", err)
		}
	default:
		return nil, invalidf("an upload is plain or in gzip, not in %.20q", encoding)
	}
	return http.MaxBytesReader(w, body, maxUpload), nil
}

type written struct {
	Name string `json:"name"`
	Type string `json:"type"`
	Path string `json:"path"`
}

func upload(w http.ResponseWriter, r *http.Request) error {
	for header := range r.Header {
		if strings.HasPrefix(header, "X-Metadata-") {
			return unserved("the metadata of files", "leave it out")
		}
	}
	body, err := uploadBody(w, r)
	if err != nil {
		return err
	}
	var files []written
	err = eachFile(body, r.Header.Get("Content-Type"), r.URL.Query().Get("path"), func(name string, content io.Reader) error {
		e, err := session(r.Context()).Write(r.Context(), name, content)
		files = append(files, written{path.Base(e.Path), "file", e.Path})
		return err
	})
	if err != nil {
		// A client that is still sending would see a broken connection, and not the reason.
		_, _ = io.CopyN(io.Discard, r.Body, 64<<20)
		return err
	}
	return writeJSON(w, http.StatusOK, files)
}

// eachFile streams the files of an upload, which is one file or a form. A path in the URL, which a signature covers,
// outweighs the names in a form.
func eachFile(body io.Reader, contentType, only string, write func(name string, content io.Reader) error) error {
	kind, parameters, _ := mime.ParseMediaType(contentType) // Any other body is the file itself.
	if kind != "multipart/form-data" {
		if only == "" {
			return invalidf("the upload has no path")
		}
		return write(only, body)
	}
	form := multipart.NewReader(body, parameters["boundary"])
	for count := 0; ; count++ {
		part, err := form.NextRawPart()
		// Only the bare error is the end of the form.
		if err == io.EOF && count > 0 {
			return nil
		} else if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			return err
		} else if err != nil {
			return invalidf("the form is malformed, or has no file: %.200s", err.Error())
		}
		// Part.FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		name := cmp.Or(only, formEscapes.Replace(disposition["filename"]))
		switch {
		case disposition["name"] != "file" || name == "":
			return invalidf(`each part of the form must be named "file", and have a filename`)
		case only != "" && count > 0:
			return invalidf("an upload with a path has one file")
		case count == maxUploadFiles:
			return invalidf("an upload has at most %d files", maxUploadFiles)
		}
		if err := write(name, part); err != nil {
			return err
		}
	}
}

// formEscapes undoes what FormData does to a file's name.
var formEscapes = strings.NewReplacer("%22", `"`, "%0D", "\r", "%0A", "\n")
