// The spatial tree: a complete binary tree over rows that are sorted into leaves of 32.
// Launcher constants: DISTANCE_OP; PROJECTED_DIMS, the number of coordinates of a box;
//   FLOAT64_BOXES (optional), which enables exact_boxes.cuh.
//
// Node 1 is the root, node i has the children 2i and 2i + 1, and the last nodes may be empty. A
// row's projected coordinates are its packed words. High-dimensional rows are projected onto a few
// axes instead, and the last coordinate may then be the norm of the residual. In both cases the
// distance between projected coordinates is at most that between the rows.
#pragma once
#include "packed.cuh"

#ifndef FLOAT64_BOXES
#define FLOAT64_BOXES 0
#endif

constexpr bool IS_SQUARED = DISTANCE_OP == L2_UNEXPANDED || DISTANCE_OP == L2_EXPANDED_16BIT;
constexpr int LEAF_SIZE = 32;
constexpr int COORD_PITCH = (PROJECTED_DIMS + 3) & -4;

// A box holds each coordinate's minimum and negated maximum, then the negated maximum packing
// error. A parent's box is therefore the elementwise minimum of its children's.
constexpr int BOX_PITCH = (2 * PROJECTED_DIMS + 4) & -4;
