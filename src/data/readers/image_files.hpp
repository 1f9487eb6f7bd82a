#pragma once

#include <string>
#include <vector>

#include "data/readers/readers.hpp"

// The parts of the reader of image folders.

namespace lockstep::data {

using Paths = std::vector<std::string>;

// image_folder.cpp: which files are read.

// The targets are the images in a second folder, each with its sample's name but for the ending.
FileContents read_images_and_masks(const Location& location, const DataRequest& request);

// image_array.cpp: the files as an Array, decoded on demand to one size, channel count and dtype.

// Sets the inputs of `contents`, and with masks (one for each image) its targets.
void open_images(const std::string& place, Paths images, Paths masks, const DataRequest& request,
                 FileContents& contents);

// True for a run of checkpoint format 1 or 2, which keeps reading its folders as it did.
bool reads_raw_pixels(const DataRequest& request);

// image_names.cpp: what the names of files and folders say.

// Where a name is not UTF-8, bytes beyond ASCII become "\xE9", so that such names stay distinct.
std::string name_as_text(const std::string& name);

// The class of each folder. Two folders can be one class, in two Unicode forms.
Names folder_classes(const Paths& folders, const DataRequest& request);

// These refuse folders or files that would otherwise train as classes or as samples.
void check_no_mask_folder(const Paths& folders);
void check_no_mask_files(const Paths& images);  // of one folder, sorted

// The path without the ending of its file's name.
std::string without_ending(const std::string& path);

}  // namespace lockstep::data
